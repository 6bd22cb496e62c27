"""Storage over a transport that makes one attempt at a time. Retrying, resuming and counting are here."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import closing
from typing import Protocol

from dask_weights.progress import REQUESTS, TaskContext
from dask_weights.storage.base import SOURCE, Body, Location, Policy, Storage, StoredObject, count_read
from dask_weights.storage.checks import changed, check_path, describe, too_long, too_short
from dask_weights.storage.retries import PIECE, TRUNCATED, Attempts, Fault
from dask_weights.storage.versions import same_version


class Stream(Protocol):
    def readinto(self, view: memoryview, /) -> int:
        """Some of the next bytes; 0 at the end."""

    def close(self) -> None: ...


class Transport(ABC):
    """Each method makes one attempt, and may raise anything that `retries.classify` understands."""

    local = False

    @abstractmethod
    def stat(self, path: str, context: TaskContext) -> StoredObject: ...

    @abstractmethod
    def listdir(self, path: str, context: TaskContext) -> list[str] | None: ...

    @abstractmethod
    def open(
        self, path: str, span: tuple[int, int] | None, context: TaskContext
    ) -> tuple[Stream, StoredObject]:
        """A span or the whole object, and the size and version of the object that it comes from."""

    def content_hash(self, path: str, context: TaskContext) -> str | None:
        return None


class RemoteStorage(Storage):
    def __init__(self, location: Location, policy: Policy, transport: Transport, origin: str = SOURCE):
        self.location, self.policy, self.transport, self.origin = location, policy, transport, origin

    def is_local(self, path: str) -> bool:
        return self.transport.local

    def stat(self, path: str) -> StoredObject:
        context = TaskContext()
        return self.attempts(path, context).run(lambda: self.transport.stat(path, context))

    def content_hash(self, path: str) -> str | None:
        context = TaskContext()
        return self.attempts(path, context).run(lambda: self.transport.content_hash(path, context))

    def listdir(self, path: str = "") -> list[str] | None:
        context = TaskContext()
        return self.attempts(path, context).run(lambda: self.transport.listdir(path.rstrip("/"), context))

    def read(self, path: str, limit: int, tally: TaskContext | None = None) -> bytes:
        counts, began = tally or TaskContext(), time.perf_counter()
        data = self.attempts(path, counts).run(lambda: self._read_once(path, limit, counts))
        count_read(counts, self.origin, len(data), time.perf_counter() - began)
        return data

    def open_range(
        self, obj: StoredObject, start: int, stop: int, tally: TaskContext, avoid: Collection[str] = ()
    ) -> Body:
        return _RemoteBody(self, obj, start, stop, tally)

    def attempts(self, path: str, context: TaskContext, span: tuple[int, int] | None = None) -> Attempts:
        check_path(self.location, path)
        return Attempts(self.policy, context, describe(self.location, path, span))

    def _read_once(self, path: str, limit: int, context: TaskContext) -> bytes:
        context.add(REQUESTS)
        stream, found = self.transport.open(path, None, context)
        with closing(stream):
            if (found.size or 0) > limit:
                raise too_long(limit)
            data, piece = bytearray(), memoryview(bytearray(min(PIECE, found.size or PIECE)))
            while count := stream.readinto(piece):
                data += piece[:count]
                if len(data) > limit:
                    raise too_long(limit)
        if found.size is not None and len(data) != found.size:
            raise Fault(f"the answer ended after {len(data)} of {found.size} bytes", TRUNCATED)
        return bytes(data)


class _RemoteBody(Body):
    def __init__(
        self, storage: RemoteStorage, obj: StoredObject, start: int, stop: int, context: TaskContext
    ):
        self.origin = storage.origin
        self._transport, self._obj, self._context = storage.transport, obj, context
        self._at, self._stop = start, stop
        self._attempts = storage.attempts(obj.path, context, (start, stop))
        self._renewed_at = start
        self._stream: Stream | None = None

    def readinto(self, view: memoryview) -> None:
        if self._at + len(view) > self._stop:
            raise ValueError("The view reaches past the end of the range.")
        first, began = self._at, time.perf_counter()
        try:
            while self._at - first < len(view):
                self._at += self._attempts.run(lambda: self._receive(view[self._at - first :]))
                # A server that lets a few bytes through each time must still run out of attempts.
                if self._at - self._renewed_at >= PIECE:
                    self._renewed_at = self._at
                    self._attempts.progressed()
        finally:
            count_read(self._context, self.origin, self._at - first, time.perf_counter() - began)

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()

    def _receive(self, view: memoryview) -> int:
        try:
            if self._stream is None:
                self._context.add(REQUESTS)
                self._stream, found = self._transport.open(
                    self._obj.path, (self._at, self._stop), self._context
                )
                self._accept(found)
            if count := self._stream.readinto(view[:PIECE]):
                return count
            raise Fault(f"the answer ended {self._stop - self._at} bytes early", TRUNCATED)
        except BaseException:
            self.close()
            raise

    def _accept(self, found: StoredObject) -> None:
        _, size, version = planned = self._obj
        if None not in (size, found.size) and size != found.size:
            raise changed(planned, found)
        if version and found.version and not same_version(version, found.version):
            raise changed(planned, found)
        if found.size is not None and found.size < self._stop:
            raise too_short(found.size)
        # Even where no version was planned, a resumed range continues the one that it began.
        self._obj = planned._replace(version=found.version or version)
