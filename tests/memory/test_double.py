"""The double is only worth something while it is like the real CuPy, which imports without a GPU."""

import importlib
import inspect
import re

import numpy as np
import pytest

from dask_weights.dtypes import DTYPES
from dask_weights.memory.cuda.runtime import device_array, device_dtype
from dask_weights.memory.geometry import c_strides
from tests.support.cupy_double import cupy_double

MODULES = ("cupy", "cupy.cuda", "cupy.cuda.runtime")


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
    return [(left.split()[-1], bool(equals)) for left, equals, _ in entries]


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
        elif callable(value) and path != ["ndarray"]:  # it takes *args; the next test calls it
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
    array, pinned, stream = cupy.zeros(64, np.uint8), cupy.cuda.PinnedMemory(64), cupy.cuda.Stream()
    target, kind = array.data.ptr, runtime.memcpyHostToDevice
    runtime.memcpyAsync(target, pinned.ptr, 64, kind, stream.ptr)
    assert not array.get().any()
    stream.synchronize()
    assert array.get().all()
    for wrong in [(target + 1, pinned.ptr, 64), (target, pinned.ptr + 1, 64), (pinned.ptr, target, 64)]:
        with pytest.raises(runtime.CUDARuntimeError, match="InvalidValue"):
            runtime.memcpyAsync(*wrong, kind, stream.ptr)
    with pytest.raises(runtime.CUDARuntimeError, match="Pitch"):
        runtime.memcpy2DAsync(target, 4, pinned.ptr, 8, 8, 2, kind, stream.ptr)
    with cupy.cuda.Device(1), pytest.raises(runtime.CUDARuntimeError):
        runtime.memcpyAsync(target, pinned.ptr, 64, kind, stream.ptr)
