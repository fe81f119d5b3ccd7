# Two of Python's own file servers stand for models, so that `serve` can be tried anywhere:
#   ckptscope serve examples/no-gpu.yaml
#   curl localhost:8080/upstream/docs/serving.md
# They use no GPU, so nothing is swapped. Each starts on demand, and stops when its ttl is over.
defaults: {ready: /, ttl: 10, gpus: none}
models:
  docs:
    cmd: python3 -m http.server ${PORT} --bind 127.0.0.1 --directory docs
  examples:
    cmd: python3 -m http.server ${PORT} --bind 127.0.0.1 --directory examples
