"""The double is only worth something while it is like the real CuPy, which imports without a GPU."""

import importlib
import inspect
import re
import subprocess
import sys

import numpy as np
import pytest

from dask_weights.dtypes import DTYPES
from dask_weights.memory.cuda.kernels import SOURCE
from dask_weights.memory.cuda.runtime import device_array, device_dtype
from dask_weights.memory.geometry import c_strides
from tests.support.cupy_double import cupy_double

MODULES = ("cupy", "cupy.cuda", "cupy.cuda.memory", "cupy.cuda.runtime")


def offered():
    """(module, attribute path, object) for everything public that the double defines."""
    with cupy_double():
        modules = [importlib.import_module(name) for name in MODULES]
    for module in modules:
        for name, value in vars(module).items():
            if name.startswith("_") or not (
                type(value) is int or getattr(value, "__module__", "") == module.__name__
            ):
                continue
            if name.isupper():
                continue
            yield module.__name__, [name], value
            for member, inner in vars(value).items() if isinstance(value, type) else ():
                if isinstance(inner, property) or (callable(inner) and not member.startswith("_")):
                    yield module.__name__, [name, member], inner


def real_parameters(function):
    """Names in order, and which are optional. Compiled functions have them only in their docstrings."""
    name = function.__name__
    written = re.match(rf"\s*(?:\w+\.)?{name}\((.*)\)", function.__doc__ or "")
    if written is None:
        return own_parameters(function)
    entries = [entry.partition("=") for entry in written[1].split(", ") if entry not in ("", "*")]
    return [(left.split()[-1].lstrip("*"), bool(equals)) for left, equals, _ in entries]


def own_parameters(function):
    return [(p.name, p.default is not p.empty) for p in inspect.signature(function).parameters.values()]


def test_everything_in_the_double_is_in_cupy_with_the_same_signature():
    ours, checked = list(offered()), set()
    pytest.importorskip("cupy")
    for module, path, value in ours:
        real = importlib.import_module(module)
        for name in path:
            real = getattr(real, name)
        if type(value) is int:
            assert value == real, path
        elif callable(value) and path not in (["ndarray"], ["RawKernel"]):  # later tests call these
            assert own_parameters(value) == real_parameters(real), path
        checked.add(path[-1])
    assert {
        "memcpy2DAsync",
        "ipcOpenMemHandle",
        "UnownedMemory",
        "record",
        "done",
        "hostAllocPortable",
    } <= checked


@pytest.mark.parametrize("dtype", DTYPES)
def test_real_cupy_accepts_our_views(dtype):
    cupy = pytest.importorskip("cupy")
    memory = cupy.cuda.UnownedMemory(1 << 40, 4096, None, 0)
    for shape in [(), (2, 0), (3, 5)]:
        array = device_array(memory, 256, shape, dtype)
        assert (array.shape, array.dtype, array.data.ptr) == (shape, device_dtype(dtype), (1 << 40) + 256)
    assert array.strides == c_strides((3, 5), dtype)
    transposed = device_array(memory, 0, (5, 3), dtype, array.strides[::-1])
    assert transposed.flags.f_contiguous and transposed.data.device_id == 0


def test_device_memory_is_garbage_that_the_host_cannot_read_by_accident(double):
    import cupy

    array = cupy.empty(8, np.uint8)
    assert array.get().all()
    for read in (np.asarray, memoryview):
        with pytest.raises(TypeError):
            read(array)


def test_copies_are_deferred_and_checked(double):
    import cupy

    runtime = cupy.cuda.runtime
    array, pinned, stream = cupy.zeros(64, np.uint8), runtime.hostAlloc(64, 0), cupy.cuda.Stream()
    target, kind = array.data.ptr, runtime.memcpyHostToDevice
    runtime.memcpyAsync(target, pinned, 64, kind, stream.ptr)
    assert not array.get().any()
    stream.synchronize()
    assert array.get().all()
    for wrong in [(target + 1, pinned, 64), (target, pinned + 1, 64), (pinned, target, 64)]:
        with pytest.raises(runtime.CUDARuntimeError, match="InvalidValue"):
            runtime.memcpyAsync(*wrong, kind, stream.ptr)
    with pytest.raises(runtime.CUDARuntimeError, match="Pitch"):
        runtime.memcpy2DAsync(target, 4, pinned, 8, 8, 2, kind, stream.ptr)
    with cupy.cuda.Device(1), pytest.raises(runtime.CUDARuntimeError):
        runtime.memcpyAsync(target, pinned, 64, kind, stream.ptr)


def test_an_event_is_not_done_while_the_copy_before_it_is_still_running(double):
    import cupy

    stream, event, seen = cupy.cuda.Stream(), cupy.cuda.Event(), []
    double.here.queue(stream.ptr).work.append(lambda: seen.append(event.done))
    event.record(stream)
    stream.synchronize()
    assert (seen, event.done) == ([False], True)


def test_cuda_does_not_survive_a_fork(double):
    code = """
import os, cupy
from dask_weights.memory.cuda.runtime import on_gpu
cupy.cuda.runtime.getDeviceCount()
if not os.fork():
    with on_gpu(0, "Nothing works"):
        os._exit(0)
os.wait()
"""
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert re.search(r"DeviceError: .*cudaErrorInitializationError.*forked.*'spawn'", child.stderr)


def test_a_kernel_is_deferred_and_its_arguments_are_checked(double):
    import cupy

    kernel = cupy.RawKernel('extern "C" __global__ void put(char *to, int value) { *to = value; }', "put")
    array, stream = cupy.zeros(1, np.uint8), cupy.cuda.Stream(non_blocking=True)
    with stream:
        kernel((1,), (1,), (array.data.ptr, np.int32(7)))
    assert array.get() == 0
    stream.synchronize()
    assert array.get() == 7
    with pytest.raises(AssertionError, match="garbage"):
        kernel((1,), (1,), (array.data.ptr, 7))
    with pytest.raises(cupy.cuda.driver.CUDADriverError, match="IllegalAddress"):
        kernel((1,), (1,), (np.zeros(1).ctypes.data, np.int32(7)))


def test_nvidias_compiler_takes_our_kernels():
    """It needs no GPU."""
    cupy = pytest.importorskip("cupy")
    nvrtc, source = cupy.cuda.nvrtc, SOURCE.read_text()
    assert cupy.RawKernel(source, "cast").name == "cast"
    program = nvrtc.createProgram(source, SOURCE.name, (), ())
    nvrtc.compileProgram(program, ("--std=c++17", "-ftz=true", "-arch=sm_90"))
    assert nvrtc.getProgramLog(program).strip("\0") == ""
    assert all(name in nvrtc.getCUBIN(program) for name in (b".text.cast", b".text.scatter"))
