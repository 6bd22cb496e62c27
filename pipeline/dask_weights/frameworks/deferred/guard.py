"""Putting copies off, and seeing to it that nobody can tell.

A copy from a deferred tensor into a model's memory only joins a queue. Every other torch call is
checked first, and the queue is carried out if the call would touch memory that a copy has yet to fill.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from dask_weights.frameworks.deferred import torch_private
from dask_weights.frameworks.deferred.operators import Effect, describe, tensors_in
from dask_weights.frameworks.deferred.queue import CopyQueue, this_thread
from dask_weights.frameworks.deferred.tensor import MEMORY_METHODS, DeferredTensor, view_of
from dask_weights.frameworks.deferred.torch_private import Unobserved, is_plain

_one_at_a_time = threading.RLock()  # since each guard replaces the same two methods


@dataclass
class Writes:
    """What has been written into one storage of the model."""

    count: int = 0
    nbytes: int = 0


class Guard:
    def __init__(self, queue: CopyQueue, model: torch.nn.Module) -> None:
        self.queue = queue
        tensors = [each for each in itertools.chain(model.parameters(), model.buffers()) if is_plain(each)]
        self._has_meta = any(tensor.is_meta for tensor in tensors)
        self._writes = weakref.WeakKeyDictionary({tensor.untyped_storage(): Writes() for tensor in tensors})
        self._saw_all = False

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """When it ends without an error, every copy is done."""
        if self._has_meta:
            # The engine makes each layer as it loads it, and hands it straight to kernels that we cannot see.
            yield
            return
        self.queue.deferring = True
        try:
            with _one_at_a_time, self._following_threads(), self._guarding():
                yield
            self._saw_all = self.queue.deferring
            self.queue.stop_deferring()
        finally:
            self.queue.deferring = False

    def writes(self, tensor: torch.Tensor) -> Writes | None:
        """Afterwards. None where they are not known, as for memory that the model got meanwhile."""
        return self._writes_to(tensor) if self._saw_all else None

    def _writes_to(self, tensor: torch.Tensor) -> Writes | None:
        return self._writes.get(tensor.untyped_storage()) if is_plain(tensor) else None

    def note_write(self, target: torch.Tensor) -> bool:
        """Whether it is the model's memory."""
        if writes := self._writes_to(target):
            writes.count += 1
            writes.nbytes += target.nbytes
        return writes is not None

    def defer(self, target: torch.Tensor, source: Any) -> bool:
        """Whether that copy has joined the queue."""
        queue = self.queue
        if not (queue.deferring and isinstance(source, DeferredTensor) and source.origin.queue is queue):
            return False
        located = source.located(target.shape)
        if located is None or not self.note_write(target):
            return False
        queue.defer(located, target)
        return True

    @contextmanager
    def _guarding(self) -> Iterator[None]:
        operators = torch_private.dispatching(_OperatorCheck(self))
        with this_thread.being(guarded=True), _CallCheck(self), operators:
            yield

    @contextmanager
    def _following_threads(self) -> Iterator[None]:
        """Torch's modes are a thread's own, so work for a pool takes them along.

        Any other new thread ends the deferring: it cannot be given modes, as it might outlive the load.
        """
        submit, start = ThreadPoolExecutor.submit, threading.Thread.start

        def guarded_submit(pool: Any, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
            def guarded() -> Any:
                with self._guarding():
                    return work(*args, **kwargs)

            if not this_thread.guarded:
                return submit(pool, work, *args, **kwargs)
            with this_thread.being(guarded=False):  # the pool may start a thread for it
                return submit(pool, guarded)

        def noticed_start(thread: threading.Thread) -> None:
            if this_thread.guarded:
                self.queue.stop_deferring()
            start(thread)

        ThreadPoolExecutor.submit, threading.Thread.start = guarded_submit, noticed_start  # type: ignore
        try:
            yield
        finally:
            ThreadPoolExecutor.submit, threading.Thread.start = submit, start  # type: ignore


class _OperatorCheck(torch_private.TorchDispatchMode):
    def __init__(self, guard: Guard) -> None:
        super().__init__()
        self._guard = guard

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        guard, described, kwargs = self._guard, describe(operator), kwargs or {}
        if described.effect is Effect.MAYBE_VIEW:
            with torch_private.dispatching(self):
                return torch_private.run_parts(operator, args, kwargs)
        if described.effect in (Effect.COPY, Effect.COMPUTE):
            with Unobserved(), guard.queue.lock:
                if described.effect is Effect.COPY and guard.defer(*args[:2]):
                    return args[0]
                for tensor in tensors_in((*args, *kwargs.values())):
                    if not isinstance(tensor, DeferredTensor):
                        guard.queue.wait_for(tensor)
                for tensor in described.written(args, kwargs):
                    guard.note_write(tensor)
        return operator(*args, **kwargs)


class _CallCheck(TorchFunctionMode):
    """Sees calls before torch makes operators of them. A loader makes dozens for each tensor."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if handle := _HANDLERS.get(function):
            return handle(self._guard, function, args, kwargs or {})
        return function(*args, **kwargs) if kwargs else function(*args)


def _reach_memory(guard: Guard, function: Any, args: Any, kwargs: Any) -> Any:
    """These need no operator. Launching a Triton kernel is one."""
    with Unobserved():
        guard.queue.wait_for(args[0])
    return function(*args, **kwargs)


def _set_data(guard: Guard, function: Any, args: Any, kwargs: Any) -> Any:
    tensor, data = args
    return function(tensor, data.kept() if isinstance(data, DeferredTensor) else data)


def _take_view(guard: Guard, function: Any, args: Any, kwargs: Any) -> Any:
    """A short cut, as an operator that passes through Python costs ten times as much."""
    base, rest = args[0], args[1:]
    if _are_numbers(rest) and (not kwargs or _are_numbers(kwargs.values())):
        if isinstance(base, DeferredTensor):
            return view_of(function, base, rest, kwargs)
        with torch_private.NoDispatch():
            if is_plain(base):
                return function(*args, **kwargs)
    return function(*args, **kwargs)


def _copy(guard: Guard, function: Any, args: Any, kwargs: Any) -> Any:
    """The same short cut, unless a mode of the engine's wants to see the operator."""
    if len(args) > 1 and torch_private.dispatch_modes() == 1:
        with Unobserved(), guard.queue.lock:
            if guard.defer(*args[:2]):
                return args[0]
    return function(*args, **kwargs)


def _are_numbers(values: Iterable[Any]) -> bool:
    """Anything else, as an index, may need a tensor's values or give a copy."""
    for value in values:
        if type(value) is slice:
            value = value.start, value.stop, value.step
        if not (type(value) in _NUMBERS or (isinstance(value, tuple) and _are_numbers(value))):
            return False
    return True


_NUMBERS = {int, type(None), type(...)}
_VIEWS = "__getitem__ chunk narrow select split squeeze t transpose unbind unsqueeze view"
_HANDLERS = {
    **{getattr(torch.Tensor, name): _take_view for name in _VIEWS.split()},
    **{getattr(torch.Tensor, name): _reach_memory for name in (*MEMORY_METHODS, "__repr__", "__format__")},
    torch.Tensor.__cuda_array_interface__.__get__: _reach_memory,
    torch.Tensor.data.__get__: _take_view,
    torch.Tensor.data.__set__: _set_data,
    torch.Tensor.copy_: _copy,
}
