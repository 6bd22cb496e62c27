"""The double of `cupy.cuda.runtime`."""

import ctypes
import mmap
import operator
import os

import numpy as np
from cuda_machine import GARBAGE, Block, CUDARuntimeError, machine

memcpyHostToDevice = 1
memcpyDeviceToHost = 2
hostAllocPortable = 1
cudaIpcMemLazyEnablePeerAccess = 1


def getDeviceCount():
    getDevice()
    return len(machine.visible)


def getDevice():
    if machine.started_by is None:
        machine.stalls.append("getDevice")
    return machine.device


def setDevice(device):
    if not 0 <= operator.index(device) < getDeviceCount():
        raise CUDARuntimeError(101)
    if device not in machine.contexts:
        machine.stalls.append("setDevice")
    machine.thread.device = device
    machine.enter("setDevice")  # since CUDA 12 this opens a context


def deviceSynchronize():
    device = machine.enter("deviceSynchronize")
    for queue in machine.queues.copy().values():
        if queue.device == device:
            queue.run(queue.issued)


def malloc(size):
    _unsigned(size)
    return machine.malloc(size)


def free(ptr):
    machine.enter("free")
    if ptr not in machine.blocks:  # it may be a straggler from an earlier test's double
        raise CUDARuntimeError(1)
    machine.free(ptr)


def hostAlloc(size, flags):
    _unsigned(size, flags)
    machine.enter("hostAlloc")
    data = mmap.mmap(-1, size)
    data.write(bytes([GARBAGE]) * size)
    address = ctypes.addressof(ctypes.c_char.from_buffer(data))
    with machine.lock:
        machine.blocks[address] = Block(data, None, None)
        machine.pinned += size
        machine.peak_pinned = max(machine.peak_pinned, machine.pinned)
    return address


def freeHost(ptr):
    machine.enter("freeHost")
    if ptr not in machine.blocks or machine.blocks[ptr].device is not None:
        raise CUDARuntimeError(1)
    machine.free(ptr)


def memGetInfo():
    gpu = machine.visible[machine.enter("memGetInfo")]
    return machine.memory - machine.used(gpu), machine.memory


def memcpy(dst, src, size, kind):
    _unsigned(dst, src, size)
    machine.enter("memcpy")
    assert kind == memcpyDeviceToHost, "uploads must be asynchronous"
    queue = machine.queue(0)
    queue.run(queue.issued)
    block, at = machine.find(src, size, on_device=True)
    ctypes.memmove(dst, block.data[at : at + size], size)


def memcpyAsync(dst, src, size, kind, stream):
    _copy("memcpyAsync", dst, size, src, size, size, 1, kind, stream)


def memcpy2DAsync(dst, dpitch, src, spitch, width, height, kind, stream):
    if not all(width <= pitch < 2**31 for pitch in (dpitch, spitch)):
        raise CUDARuntimeError(12)
    _copy("memcpy2DAsync", dst, dpitch, src, spitch, width, height, kind, stream)


def memsetAsync(ptr, value, size, stream):
    _unsigned(ptr, size, stream)
    machine.enter("memsetAsync")
    target = _rows(ptr, size, size, 1, on_device=True)
    with machine.lock:
        machine.queue(stream).work.append(lambda: target.fill(value))


def ipcGetMemHandle(devPtr):
    machine.enter("ipcGetMemHandle")
    block, at = machine.find(devPtr, 1, on_device=True)
    if at:
        raise CUDARuntimeError(1)
    return block.path.encode().ljust(64, b"\0")


def ipcOpenMemHandle(handle, flags=cudaIpcMemLazyEnablePeerAccess):
    if not isinstance(handle, bytes) or len(handle) != 64:
        raise TypeError("the handle must be 64 bytes")
    device = machine.enter("ipcOpenMemHandle")
    name = handle.rstrip(b"\0").decode()
    _, gpu, pid, *_ = name.split("-")
    if int(pid) == os.getpid():
        raise CUDARuntimeError(201)
    if int(gpu) != machine.visible[device] or not os.path.exists(f"{machine.folder}/{name}"):
        raise CUDARuntimeError(400)
    return machine.map(name, device)


def ipcCloseMemHandle(devPtr):
    if machine.enter("ipcCloseMemHandle") != machine.blocks.pop(devPtr).device:
        raise CUDARuntimeError(1)


def _copy(call, dst, dpitch, src, spitch, width, height, kind, stream):
    _unsigned(dst, dpitch, src, spitch, width, height, stream)
    machine.enter(call)
    if kind not in (memcpyHostToDevice, memcpyDeviceToHost):
        raise CUDARuntimeError(1)
    machine.calls["upload"] += kind == memcpyHostToDevice
    # CUDA would take pageable memory too, but copy it synchronously.
    target = _rows(dst, dpitch, width, height, on_device=kind == memcpyHostToDevice)
    source = _rows(src, spitch, width, height, on_device=kind == memcpyDeviceToHost)
    with machine.lock:
        machine.queue(stream).work.append(lambda: np.copyto(target, source))


def _rows(address, pitch, width, height, on_device):
    block, at = machine.find(address, pitch * (height - 1) + width, on_device)
    if on_device and block.device != machine.device:
        raise CUDARuntimeError(1)
    return np.ndarray((height, width), np.uint8, block.data, at, (pitch, 1))


def _unsigned(*numbers):
    if min(map(operator.index, numbers)) < 0:
        raise OverflowError("can't convert negative value to size_t")
