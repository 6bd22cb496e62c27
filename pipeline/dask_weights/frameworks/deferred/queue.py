"""The copies out of one checkpoint that were asked for and are not done yet."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dask_weights.api.open import OpenCheckpoint
from dask_weights.frameworks.deferred import read_ahead
from dask_weights.frameworks.deferred.copies import QueuedCopy, carry_out, new_memory
from dask_weights.frameworks.deferred.regions import Region, Regions
from dask_weights.frameworks.deferred.torch_private import Unobserved, is_plain
from dask_weights.frameworks.deferred.views import BoxView

MAX_PENDING = 8192  # each costs a few KiB of Python objects until it is done


class _ThisThread(threading.local):
    guarded = False  # it runs an engine's code, and a guard sees its torch calls

    @contextmanager
    def being(self, *, guarded: bool) -> Iterator[None]:
        before, self.guarded = self.guarded, guarded
        try:
            yield
        finally:
            self.guarded = before


this_thread = _ThisThread()


class CopyQueue:
    """Every read for deferred tensors goes through here. Any thread may call it."""

    def __init__(self, checkpoint: OpenCheckpoint) -> None:
        self.checkpoint = checkpoint
        self.lock = threading.RLock()
        self.deferring = False
        self.ahead = read_ahead.ReadAhead(checkpoint)
        self._copies: list[QueuedCopy] = []
        self._pending = Regions()
        self._failure: BaseException | None = None

    def defer(self, source: BoxView, target: torch.Tensor) -> None:
        """Call it unobserved. Whatever touches the target from now on has to `wait_for` it first."""
        region = Region.of(target)
        with self.lock:
            if len(self._copies) >= MAX_PENDING or self._pending.overlaps(region):
                self._flush()
            # An alias, since assigning to `.data` would point the caller's object elsewhere.
            self._copies.append(QueuedCopy(source, target.detach()))
            self._pending.add(region)

    def wait_for(self, tensor: torch.Tensor) -> None:
        """Call it unobserved. On return, no copy into any element of the tensor is pending."""
        with self.lock:
            if not self._copies or not tensor.numel() or tensor.is_meta:
                return
            if not is_plain(tensor) or self._pending.overlaps(Region.of(tensor)):
                self._flush()

    def stop_deferring(self) -> None:
        """It raises what any flush has raised, in case the engine or one of its threads dropped that."""
        with self.lock:
            self.deferring = False
            self._flush()

    def copy_now(self, source: BoxView, target: torch.Tensor) -> None:
        if self.ahead.nbytes(source.name, source.box) <= read_ahead.AHEAD_BYTES:
            target.copy_(self.values(source))
            return
        with self._reading(), torch.inference_mode():
            lend = self.ahead.held.lend if self.checkpoint.bases else None
            carry_out(self.checkpoint, [QueuedCopy(source, target.detach())], lend)

    def values(self, source: BoxView) -> torch.Tensor:
        """To be read and not changed."""
        with self._reading():
            return source.taken_from(self.ahead.values(source.name, source.box, self.deferring))

    def whole(self, name: str) -> torch.Tensor:
        """A stored tensor in new memory."""
        box = tuple((0, size) for size in self.checkpoint[name].shape)
        with self._reading():
            return self.checkpoint.read([(name, box, new_memory(self.checkpoint, name, box))])[0]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with self.lock:
            if self.deferring and not this_thread.guarded:  # it may go on to touch any of the model
                self.stop_deferring()
            with Unobserved(), this_thread.being(guarded=False):
                yield

    def _flush(self) -> None:
        if self._failure is not None:
            raise self._failure
        copies, self._copies, self._pending = self._copies, [], Regions()
        try:
            # Only in inference mode can every target be written, whichever mode it was made in.
            with Unobserved(), this_thread.being(guarded=False), torch.inference_mode():
                carry_out(self.checkpoint, copies, self.ahead.held.note)
        except BaseException as error:
            self._failure = error
            raise
