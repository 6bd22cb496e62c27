"""The double of `cupy.cuda`."""

import contextlib
import ctypes
import mmap

from cuda_machine import GARBAGE, Block, CUDARuntimeError, Queue, machine

from . import runtime


class Device:
    def __init__(self, device=None):
        self.id = runtime.getDevice() if device is None else int(device)

    def __enter__(self):
        self._before = runtime.getDevice()
        runtime.setDevice(self.id)
        return self

    def __exit__(self, *args):
        runtime.setDevice(self._before)

    def use(self):
        runtime.setDevice(self.id)
        return self


class Memory:
    ptr = 0

    def __init__(self, size):
        self.size, self.device_id = size, machine.device
        if size:
            self.ptr = machine.malloc(size)

    def __del__(self, free=machine.free):
        if self.ptr:
            free(self.ptr)


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self.size, self._owner, self.device_id = ptr, size, owner, device_id
        if device_id < 0:
            self.device_id = machine.find(ptr, size, on_device=True)[0].device


class MemoryPointer:
    def __init__(self, mem, offset):
        if not isinstance(mem, Memory | UnownedMemory):
            raise TypeError("Argument 'mem' has incorrect type")
        assert mem.ptr != 0 or offset == 0
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id


class PinnedMemory:
    ptr = 0

    def __init__(self, size, flags=0):
        machine.enter("hostAlloc")
        data = mmap.mmap(-1, size)
        data.write(bytes([GARBAGE]) * size)
        self.size, self.ptr = size, ctypes.addressof(ctypes.c_char.from_buffer(data))
        with machine.lock:
            machine.blocks[self.ptr] = Block(data, None, None)
            machine.pinned += size
            machine.peak_pinned = max(machine.peak_pinned, machine.pinned)

    def __del__(self, machine=machine):
        if self.ptr:
            machine.free(self.ptr)
            with contextlib.suppress(FileNotFoundError):  # the double has been switched off
                machine.enter("freeHost")


def PinnedMemoryPointer(mem, offset):
    """A function, as a class written in Python cannot export a buffer before Python 3.12."""
    data = machine.blocks[mem.ptr].data
    pointer = (ctypes.c_byte * (mem.size - offset)).from_buffer(data, offset)
    pointer.mem, pointer.ptr = mem, mem.ptr + offset
    return pointer


class Stream:
    def __init__(self, null=False, non_blocking=False, ptds=False, priority=None):
        self.device_id = machine.enter("streamCreate")
        self.ptr = next(machine.numbers)
        self._queue = machine.queues[self.ptr] = Queue(self.device_id)

    def synchronize(self):
        self._queue.run(self._queue.issued)


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self._queue, self._place = Queue(machine.enter("eventCreate")), 0

    @property
    def done(self):
        return self._queue.done >= self._place

    def record(self, stream=None):
        queue = machine.queue(0 if stream is None else stream.ptr)
        if queue.device != self._queue.device:
            raise CUDARuntimeError(400)
        with machine.lock:
            self._queue, self._place = queue, queue.issued

    def synchronize(self):
        self._queue.run(self._place)
