"""What the NVIDIA driver can tell without a context, which would cost each GPU hundreds of megabytes.

CuPy cannot answer these: its free-memory call opens a context, and it cuts a UUID at the first zero byte.
"""

from __future__ import annotations

import ctypes
import uuid
from ctypes import byref, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from typing import NamedTuple

from dask_weights.errors import DeviceError

CUDA, NVML = "libcuda.so.1", "libnvidia-ml.so.1"


class Gpu(NamedTuple):
    index: int  # type: ignore[assignment]  # in this process, after CUDA_VISIBLE_DEVICES
    uuid: str  # as `nvidia-smi -L` and CUDA_VISIBLE_DEVICES spell it
    name: str
    free: int  # all of `total` where the driver's management library is not installed
    total: int


def list_gpus() -> list[Gpu]:
    cuda = _library(CUDA)
    count = c_int()
    if cuda is None or cuda.cuInit(0) or cuda.cuDeviceGetCount(byref(count)):
        return []
    gpus = [_describe(cuda, index) for index in range(count.value)]
    nvml = _library(NVML)
    if nvml is None or nvml.nvmlInit_v2():
        return gpus
    try:
        return [_measured(nvml, gpu) for gpu in gpus]
    finally:
        nvml.nvmlShutdown()


def has_context(index: int) -> bool:
    """Whether this process already works on that GPU."""
    cuda = _library(CUDA)
    device, flags, active = c_int(), c_uint(), c_int()
    if cuda is None or cuda.cuDeviceGet(byref(device), index):
        return False
    return not cuda.cuDevicePrimaryCtxGetState(device, byref(flags), byref(active)) and bool(active.value)


def _describe(cuda: ctypes.CDLL, index: int) -> Gpu:
    device, total = c_int(), c_size_t()
    identity, name = ctypes.create_string_buffer(16), ctypes.create_string_buffer(256)
    status = (
        cuda.cuDeviceGet(byref(device), index)
        or cuda.cuDeviceGetUuid_v2(identity, device)
        or cuda.cuDeviceGetName(name, len(name), device)
        or cuda.cuDeviceTotalMem_v2(byref(total), device)
    )
    if status:
        raise DeviceError(
            f"The driver cannot describe GPU {index} (CUDA error {status}). "
            "Check it with nvidia-smi, or leave it out of CUDA_VISIBLE_DEVICES."
        )
    label = name.value.decode(errors="replace")
    return Gpu(index, f"GPU-{uuid.UUID(bytes=identity.raw)}", label, total.value, total.value)


def _measured(nvml: ctypes.CDLL, gpu: Gpu) -> Gpu:
    handle, memory = c_void_p(), (c_ulonglong * 3)()  # total, free, used
    # A MIG instance has a prefix of its own.
    for identity in (gpu.uuid, "MIG" + gpu.uuid.removeprefix("GPU")):
        if nvml.nvmlDeviceGetHandleByUUID(identity.encode(), byref(handle)):
            continue
        free = gpu.total if nvml.nvmlDeviceGetMemoryInfo(handle, memory) else min(memory[1], gpu.total)
        return gpu._replace(uuid=identity, free=free)
    return gpu


def _library(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None
