"""The stand-in for NVIDIA's `cuda-checkpoint` utility."""
