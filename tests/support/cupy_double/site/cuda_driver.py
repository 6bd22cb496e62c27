"""libcuda and NVML as C function pointers, so that arguments really cross ctypes."""

import ctypes
import re
import sys
import uuid
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from types import SimpleNamespace

from cuda_machine import machine

NOT_INITIALIZED, INVALID_DEVICE, NOT_FOUND = 3, 101, 6


def c_function(*types):
    return CFUNCTYPE(c_int, *types)


def cuda_function(*types):
    """One that fails until cuInit has been called."""
    return lambda call: c_function(*types)(lambda *args: call(*args) if machine.started else NOT_INITIALIZED)


def store(pointer, value):
    pointer[0] = value
    return 0


@c_function(c_uint)
def cuInit(flags):
    return machine.start()


@cuda_function(POINTER(c_int))
def cuDeviceGetCount(count):
    return store(count, len(machine.visible))


@cuda_function(POINTER(c_int), c_int)
def cuDeviceGet(device, ordinal):
    return store(device, ordinal) if 0 <= ordinal < len(machine.visible) else INVALID_DEVICE


@cuda_function(c_void_p, c_int)
def cuDeviceGetUuid_v2(out, device):
    ctypes.memmove(out, uuid.UUID(machine.uuids[machine.visible[device]][4:]).bytes, 16)
    return 0


@cuda_function(c_void_p, c_int, c_int)
def cuDeviceGetName(out, length, device):
    ctypes.memmove(out, b"Test double\0", min(length, 12))
    return 0


@cuda_function(POINTER(c_size_t), c_int)
def cuDeviceTotalMem_v2(total, device):
    return store(total, machine.memory)


@cuda_function(c_int, POINTER(c_uint), POINTER(c_int))
def cuDevicePrimaryCtxGetState(device, flags, active):
    return store(flags, 0) or store(active, device in machine.contexts)


@cuda_function(POINTER(c_void_p), c_int)
def cuDevicePrimaryCtxRetain(context, device):
    machine.open_context(device)
    return store(context, (1 << 41) + device)


@c_function()
def nvmlInit_v2():
    return 0


@c_function()
def nvmlShutdown():
    return 0


@c_function(c_char_p, POINTER(c_void_p))
def nvmlDeviceGetHandleByUUID(identity, handle):
    known = identity.decode() in machine.uuids
    return store(handle, (1 << 40) + machine.uuids.index(identity.decode())) if known else NOT_FOUND


@c_function(c_void_p, POINTER(c_ulonglong))
def nvmlDeviceGetMemoryInfo(handle, memory):
    used = machine.used(handle - (1 << 40))
    memory[0], memory[1], memory[2] = machine.memory, machine.memory - used, used
    return 0


def install():
    libraries = {"libcuda.so.1": "cu[A-Z]", "libnvidia-ml.so.1": "nvml"}

    class CDLL(ctypes.CDLL):
        def __new__(cls, name, *args, **kwargs):
            if name not in libraries:
                return super().__new__(cls)
            # Dask monitors GPUs through pynvml if that is installed, with calls that the double lacks.
            for_dask = sys._getframe(1).f_globals["__name__"].startswith("pynvml")
            if libraries[name] == "nvml" and (for_dask or not machine.has_nvml):
                raise OSError(f"{name}: cannot open shared object file")
            return SimpleNamespace(
                **{key: call for key, call in globals().items() if re.match(libraries[name], key)}
            )

    ctypes.CDLL = CDLL
