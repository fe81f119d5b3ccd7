"""Use one large allocation, from end to end, in each way that takes an address and a length."""

import cupy
import numpy
from cuda.bindings import driver
from cupy.cuda import runtime, texture

ROWS, WIDTH = 8192, 8192  # 64 MiB
LENGTH = ROWS * WIDTH
first, second = (cupy.cuda.Memory(LENGTH) for _ in range(2))
view = cupy.ndarray((ROWS, WIDTH), cupy.uint8, cupy.cuda.MemoryPointer(second, 0))
data = numpy.random.default_rng(0).integers(0, 256, (ROWS, WIDTH), numpy.uint8)
failures = []


def ok(returned):
    assert not returned[0], returned[0]
    return returned[1] if len(returned) == 2 else returned[1:]


def flat():
    runtime.memcpy(first.ptr, data.ctypes.data, LENGTH, runtime.memcpyDefault)
    runtime.memcpy(second.ptr, first.ptr, LENGTH, runtime.memcpyDefault)
    return (view.get() == data).all()


def in_rows():
    runtime.memcpy2D(first.ptr, WIDTH, data.ctypes.data, WIDTH, 4000, ROWS, runtime.memcpyDefault)
    runtime.memcpy2D(second.ptr, WIDTH, first.ptr, WIDTH, 4000, ROWS, runtime.memcpyDefault)
    back = numpy.zeros_like(data)
    runtime.memcpy2D(back.ctypes.data, WIDTH, second.ptr, WIDTH, 4000, ROWS, runtime.memcpyDefault)
    return (back[:, :4000] == data[:, :4000]).all()


def set_in_rows():
    ok(driver.cuMemsetD2D8(second.ptr, WIDTH, 7, 100, ROWS))
    return int(view.sum()) == 700 * ROWS


def by_peer_copy():
    runtime.memcpyPeer(second.ptr, 0, first.ptr, 0, LENGTH)
    return (view.get() == data).all()


def in_a_graph():
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        runtime.memsetAsync(second.ptr, 1, LENGTH, stream.ptr)
        runtime.memcpyAsync(second.ptr, first.ptr, LENGTH, runtime.memcpyDefault, stream.ptr)
        stream.end_capture().launch(stream)
        stream.synchronize()
    return (view.get() == data).all()


def through_an_array():
    channel = texture.ChannelFormatDescriptor(8, 0, 0, 0, runtime.cudaChannelFormatKindUnsigned)
    array = texture.CUDAarray(channel, WIDTH, ROWS // 64, 64)
    source = cupy.ndarray((64, ROWS // 64, WIDTH), cupy.uint8, cupy.cuda.MemoryPointer(first, 0))
    array.copy_from(source)
    array.copy_to(view.reshape(source.shape))
    return (view.get() == data).all()


def as_a_texture():
    channel = texture.ChannelFormatDescriptor(8, 0, 0, 0, runtime.cudaChannelFormatKindUnsigned)
    linear = {"arr": view, "chDesc": channel, "sizeInBytes": LENGTH}
    resource = texture.ResourceDescriptor(runtime.cudaResourceTypeLinear, **linear)
    return texture.TextureObject(resource, texture.TextureDescriptor()).ptr


def described():
    kinds, last = driver.CUpointer_attribute, first.ptr + LENGTH - 1
    start = ok(driver.cuPointerGetAttribute(kinds.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, last))
    length = ok(driver.cuPointerGetAttribute(kinds.CU_POINTER_ATTRIBUTE_RANGE_SIZE, last))
    found = [start, length, *ok(driver.cuMemGetAddressRange(last))]
    return [*map(int, found)] == [first.ptr, LENGTH] * 2


WAYS = (flat, in_rows, set_in_rows, by_peer_copy, in_a_graph, through_an_array, as_a_texture)
for way in (*WAYS, described):
    view.fill(0)
    runtime.deviceSynchronize()
    try:
        assert way(), "the result is wrong"
    except Exception as error:
        failures.append(f"{way.__name__}: {error!r}")
raise SystemExit("\n".join(failures) or 0)
