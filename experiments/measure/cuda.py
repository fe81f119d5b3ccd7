"""The little of the CUDA driver API that our own workloads need."""

import ctypes
from typing import Any

from ckptscope.errors import Error

u64 = ctypes.c_uint64
_OUT_OF_MEMORY = 2


class NoGpu(Error):
    """There is no driver here, or it finds no GPU."""


class Cuda:
    """A context on the first visible GPU."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
            self.call("cuInit", 0)
        except (OSError, Error) as error:
            raise NoGpu(
                f"No usable NVIDIA GPU ({str(error).rstrip('.')}). Check `nvidia-smi`. "
                "`ckptscope demo` works without one."
            ) from None
        device, context = ctypes.c_int(), ctypes.c_void_p()
        self.call("cuDeviceGet", ctypes.byref(device), 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        self.call("cuCtxSetCurrent", context)

    def call(self, function: str, *arguments: Any) -> None:
        if result := getattr(self._library, function)(*arguments):
            name = ctypes.c_char_p(b"an unknown error")
            self._library.cuGetErrorName(result, ctypes.byref(name))
            remedy = " Free some GPU memory, or ask for less." if result == _OUT_OF_MEMORY else ""
            raise Error(f"{function} gave {(name.value or b'').decode()} ({result}).{remedy}")

    def allocate(self, length: int, function: str = "cuMemAlloc_v2") -> int:
        address = u64()
        self.call(function, ctypes.byref(address), u64(length))
        return address.value

    def to_gpu(self, gpu: int, host: int, length: int) -> None:
        self.call("cuMemcpyHtoD_v2", u64(gpu), u64(host), u64(length))
        self.call("cuCtxSynchronize")  # a pageable copy returns before its last DMA

    def to_host(self, gpu: int, host: int, length: int) -> None:
        self.call("cuMemcpyDtoH_v2", u64(host), u64(gpu), u64(length))

    def load_kernel(self, ptx: bytes, name: str) -> ctypes.c_void_p:
        module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
        self.call("cuModuleLoadData", ctypes.byref(module), ptx)
        self.call("cuModuleGetFunction", ctypes.byref(kernel), module, name.encode())
        return kernel

    def launch(self, kernel: ctypes.c_void_p, blocks: int, threads: int, *arguments: int) -> None:
        """Run a kernel whose parameters are all 64 bits wide, and wait for it."""
        self.begin(kernel, blocks, threads, *arguments)
        self.call("cuCtxSynchronize")

    def begin(self, kernel: ctypes.c_void_p, blocks: int, threads: int, *arguments: int) -> None:
        values = [u64(argument) for argument in arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        self.call("cuLaunchKernel", kernel, blocks, 1, 1, threads, 1, 1, 0, None, pointers, None)
