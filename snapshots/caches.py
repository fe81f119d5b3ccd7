"""Where programs keep what they compile while they run. None of it is installed software."""

import re
from collections.abc import Callable

_FOLDERS = re.compile(
    r"/(\.triton|\.nv|\.cupy|\.deep_gemm|\.tilelang|torchinductor_[^/]*|torch_extensions"
    r"|\.cache/(vllm|sglang|flashinfer|tvm-ffi|triton|deep_gemm|torch/kernels))/"
)
_VARIABLES = (
    *("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "VLLM_CACHE_ROOT"),
    *("TVM_FFI_CACHE_DIR", "DG_JIT_CACHE_DIR", "CUPY_CACHE_DIR", "NUMBA_CACHE_DIR"),
    "CUDA_CACHE_PATH",
)


def matcher(variable: Callable[[str], str | None]) -> Callable[[str], bool]:
    """Return whether a path is in a compile cache, for a program that has those variables."""
    named = tuple(f"{path.rstrip('/')}/" for path in map(variable, _VARIABLES) if path)
    return lambda path: path.startswith(named) or bool(_FOLDERS.search(path))
