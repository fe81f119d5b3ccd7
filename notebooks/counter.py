"""A counter that lives on the GPU and starts at 100. It needs no CUDA toolkit.

It prints its pid and writes its compiled kernels to counter.cubin. Then it answers each line:
an empty one with the next count, `peek` with the count, and `spin MS` by starting a long kernel.
"""

import os
import sys
from ctypes import addressof, byref, c_int, c_void_p, string_at
from pathlib import Path

from ckptscope.experiments.measure.cuda import Cuda, u64

PTX_INPUT = 1


def compiled(cuda, ptx):
    link, cubin, size = c_void_p(), c_void_p(), u64()
    cuda.call("cuLinkCreate_v2", 0, None, None, byref(link))
    cuda.call("cuLinkAddData_v2", link, PTX_INPUT, ptx, u64(len(ptx) + 1), b"ptx", 0, None, None)
    cuda.call("cuLinkComplete", link, byref(cubin), byref(size))
    return string_at(cubin, size.value)


def main():
    cuda = Cuda()
    cubin = compiled(cuda, Path(__file__).with_suffix(".ptx").read_bytes())
    Path("counter.cubin").write_bytes(cubin)
    module, increment, spin, counter = c_void_p(), c_void_p(), c_void_p(), u64()
    value = c_int.from_address(cuda.allocate(4, "cuMemAllocHost_v2"))
    cuda.call("cuModuleLoadData", byref(module), cubin)
    cuda.call("cuModuleGetFunction", byref(increment), module, b"increment")
    cuda.call("cuModuleGetFunction", byref(spin), module, b"spin")
    cuda.call("cuModuleGetGlobal_v2", byref(counter), None, module, b"counter")
    print(os.getpid(), flush=True)
    for words in map(str.split, sys.stdin):
        if words[:1] == ["spin"]:
            duration = u64(int(words[1]) * 1_000_000)
            arguments = (c_void_p * 1)(addressof(duration))
            cuda.call("cuLaunchKernel", spin, 1, 1, 1, 1, 1, 1, 0, None, arguments, None)
            print("spinning", flush=True)
            continue
        if not words:
            cuda.launch(increment, 1, 1)
        cuda.to_host(counter.value, addressof(value), 4)
        count, value.value = value.value, 0  # leave no second copy for a search to find
        print(count, flush=True)


if __name__ == "__main__":
    main()
