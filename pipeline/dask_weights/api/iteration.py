"""Whole tensors one after another, as the `load_weights` methods of inference engines take them."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from dask_weights import plugins
from dask_weights.checkpoint.index import Checkpoint
from dask_weights.checkpoint.open import open_checkpoint
from dask_weights.config import DistributedConfig, MiB, WeightLoadingConfig, byte_count, split_options
from dask_weights.errors import ConfigError, DeviceError
from dask_weights.memory.borrowed import Borrowed
from dask_weights.memory.handover import to_torch
from dask_weights.models.slices import Slices, TensorSlice
from dask_weights.planning.assignment import target_dtypes
from dask_weights.progress import TaskContext
from dask_weights.transfer.arrays import fill, read_arrays

_BATCH_BYTES = 64 * MiB
# What a tensor costs beyond its elements. It also keeps a batch of tiny tensors from growing without end.
_TENSOR_OVERHEAD = 4096
# Batches share the readers. Several are open so that one's last request does not leave the others idle.
_OPEN_BATCHES = 4

_Read = Callable[[Slices, TaskContext], list[Any]]


def iter_weights(
    source: str | os.PathLike[str], *, budget: int | str = "1GiB", **options: Any
) -> Generator[tuple[str, Any], None, None]:
    """Yield (stored name, torch tensor) for every tensor, verified and read ahead in parallel.

    `budget` bounds the bytes that have been read but not yet yielded; a larger tensor comes alone. Each
    tensor is the caller's and has memory of its own: on the host, or with `device="cuda"` on the current
    GPU. The other options are those of `WeightLoadingConfig`. Closing the generator stops the reading.
    """
    # Not a generator itself, so that a wrong option or source fails at the call.
    limit = byte_count("budget", budget)
    loading, distributed = split_options(source, options)
    if distributed != DistributedConfig():
        raise ConfigError("iter_weights yields whole tensors in this process. For slices, use dw.load_rank.")
    device = _device(loading.device)
    checkpoint = open_checkpoint(loading, plugins.formats)
    dtypes = target_dtypes(checkpoint, loading.dtype)
    slices = [
        TensorSlice.of_box(name, dtypes.get(name, tensor.dtype), tensor.shape)
        for name, tensor in checkpoint.tensors.items()
    ]
    batches = _batches(slices, min(_BATCH_BYTES, limit // _OPEN_BATCHES))
    return _read_ahead(batches, partial(_read, checkpoint, loading, device), limit)


def _device(option: str) -> Any:
    """The caller's current GPU, which our threads would not inherit, or None for the host."""
    try:
        import torch
    except ImportError as error:
        raise ConfigError("iter_weights needs PyTorch: pip install 'dask-weights[torch]'.") from error
    if option != "cuda":
        return None
    if not torch.cuda.is_available():
        raise DeviceError("device='cuda', but PyTorch sees no GPU. Leave it out to get host tensors.")
    return torch.device("cuda", torch.cuda.current_device())


def _cost(slices: Sequence[TensorSlice]) -> int:
    return sum(piece.nbytes + _TENSOR_OVERHEAD for piece in slices)


def _batches(slices: Sequence[TensorSlice], size: int) -> list[Slices]:
    batches: list[list[TensorSlice]] = []
    room = 0
    for piece in slices:
        if _cost([piece]) > room:
            batches.append([])
            room = size
        batches[-1].append(piece)
        room -= _cost([piece])
    return [Slices(batch) for batch in batches]


def _read(
    checkpoint: Checkpoint, loading: WeightLoadingConfig, device: Any, batch: Slices, context: TaskContext
) -> list[Any]:
    if device is None:
        arrays = read_arrays(checkpoint, batch, loading, context)
        return [to_torch(array, piece.dtype) for array, piece in zip(arrays, batch, strict=True)]
    import torch

    # From torch's allocator, so that the engine can use the memory again once it drops a tensor.
    tensors = [torch.empty(piece.shape, dtype=getattr(torch, piece.dtype), device=device) for piece in batch]
    destination = Borrowed(batch, tensors, loading.tuning)
    try:
        fill(checkpoint, destination, loading, context)
    finally:
        destination.finish()
    return tensors


def _read_ahead(batches: Sequence[Slices], read: _Read, limit: int) -> Generator[tuple[str, Any], None, None]:
    pool = ThreadPoolExecutor(_OPEN_BATCHES, thread_name_prefix="dask-weights-ahead")
    started: deque[tuple[Slices, TaskContext, Future[list[Any]]]] = deque()
    waiting = deque((_cost(batch), batch) for batch in batches)
    held = 0

    def top_up() -> None:
        nonlocal held
        while waiting and (not held or held + waiting[0][0] <= limit):
            (cost, batch), context = waiting.popleft(), TaskContext()
            held += cost
            started.append((batch, context, pool.submit(read, batch, context)))

    try:
        top_up()
        while started:
            batch, _, future = started[0]
            tensors = future.result()
            tensors.reverse()
            for piece in batch:
                held -= _cost([piece])
                top_up()
                # Popped, so that no reference of ours outlives the caller's.
                yield piece.name, tensors.pop()
            started.popleft()
    finally:
        for _, context, _ in started:
            context.stop.set()
        # The garbage collector may close a forgotten generator in one of the threads that we would wait for.
        ours = threading.current_thread().name.startswith("dask-weights")
        pool.shutdown(wait=not ours, cancel_futures=True)
