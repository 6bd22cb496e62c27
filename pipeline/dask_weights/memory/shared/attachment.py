"""A shard that another process on this host holds, seen without a copy."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NoReturn

import numpy as np

from dask_weights.dtypes import DTYPES
from dask_weights.errors import DeviceError, ModelStateError
from dask_weights.memory.cuda.driver import list_gpus
from dask_weights.memory.cuda.runtime import device_array, device_memory, on_gpu
from dask_weights.memory.destination import Destination
from dask_weights.memory.geometry import slice_starts
from dask_weights.memory.pages import file_pages
from dask_weights.memory.shard import Shard
from dask_weights.memory.shared.file import AttachedFile
from dask_weights.models.slices import Slices
from dask_weights.progress import TaskContext


def attach(handle: Mapping[str, Any]) -> Shard:
    """The shard that `Arena.publish` gave `handle` for. It stays attached until its last array has gone."""
    attached = AttachedFile(handle)
    try:
        if attached.header["device"] == "cpu":
            memory = file_pages(attached.file.fileno(), handle["listing"], attached=True)
        else:
            memory = _open_on_gpu(attached, in_this_process=handle["pid"] == os.getpid())
    except BaseException:
        attached.file.close()  # a traceback must not count as an attacher
        raise
    return Shard(
        _Attached(attached, memory), attached.header["rank"], attached.layout(), attached.header["config"]
    )


class _Attached(Destination):
    def __init__(self, attached: AttachedFile, memory: Any) -> None:
        self.device = attached.header["device"]
        self._attached = attached
        self._memory = memory

    @cached_property
    def slices(self) -> Slices:  # type: ignore[override]
        return self._attached.slices()

    @cached_property
    def _starts(self) -> list[int]:
        return slice_starts(self.slices)[0]

    def array(self, index: int) -> Any:
        piece, start = self.slices[index], self._starts[index]
        if self.device == "cuda":
            return device_array(self._memory, start, piece.shape, piece.dtype)
        return np.ndarray(piece.shape, DTYPES[piece.dtype], self._memory, start)

    def writer(self, context: TaskContext) -> NoReturn:
        raise ModelStateError("An attached shard is read-only. Reload the model where it was loaded.")


def _open_on_gpu(attached: AttachedFile, in_this_process: bool) -> Any:
    ipc, rank = attached.header["ipc"], attached.header["rank"]
    gpu = next((gpu.index for gpu in list_gpus() if gpu.uuid == ipc["uuid"]), None)
    if gpu is None:
        raise DeviceError(
            f"Cannot attach to rank {rank}: its GPU is not visible to this process. "
            f"Add {ipc['uuid']} to CUDA_VISIBLE_DEVICES."
        )
    with on_gpu(gpu, f"Cannot attach to rank {rank} by CUDA IPC") as runtime:
        # CUDA refuses a handle in the process that made it, where the address itself is good.
        address = (
            ipc["address"] if in_this_process else runtime.ipcOpenMemHandle(bytes.fromhex(ipc["handle"]))
        )
    detach = partial(_detach, attached, gpu, None if in_this_process else address)
    return device_memory(gpu, address, ipc["size"], detach)


def _detach(attached: AttachedFile, gpu: int, address: int | None) -> None:
    try:
        with suppress(DeviceError), on_gpu(gpu, "Cannot detach") as runtime:
            runtime.deviceSynchronize()  # kernels may still be reading
            if address is not None:
                runtime.ipcCloseMemHandle(address)
    finally:
        attached.file.close()
