"""A plugin with which vLLM and SGLang give up their KV cache when ckptscope asks.

It runs in the engine's Python, so it uses nothing of ckptscope's but the shim's C functions. The
folder above goes on the engine's PYTHONPATH, where the engine finds its entry points.
"""
