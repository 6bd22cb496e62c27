"""Files on this host, read straight into the caller's memory."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Collection

from dask_weights.progress import REQUESTS, TaskContext
from dask_weights.storage.base import SOURCE, Body, Location, Policy, Storage, StoredObject, count_read
from dask_weights.storage.checks import changed, check_path, describe, too_long, too_short
from dask_weights.storage.columns import copy_mapped, narrow
from dask_weights.storage.direct import DirectReader, is_cold, is_resident
from dask_weights.storage.mounts import MAPPABLE, filesystem_type
from dask_weights.storage.retries import Attempts, Fault, classify
from dask_weights.storage.versions import file_version, same_version


class LocalStorage(Storage):
    def __init__(self, location: Location, policy: Policy, origin: str = SOURCE) -> None:
        self.location, self.policy, self.origin = location, policy, origin

    def is_local(self, path: str) -> bool:
        return True

    def is_warm(self, path: str, start: int, stop: int) -> bool:
        try:
            fd = os.open(self.resolve(path), os.O_RDONLY | os.O_NONBLOCK)
        except OSError:  # the read will say so
            return False
        try:
            return filesystem_type(os.fstat(fd).st_dev) == "tmpfs" or bool(is_resident(fd, start, stop))
        finally:
            os.close(fd)

    def stat(self, path: str) -> StoredObject:
        full = self.resolve(path)
        return self.attempts(path, TaskContext()).run(lambda: _found(path, os.stat(full)))

    def read(self, path: str, limit: int, tally: TaskContext | None = None) -> bytes:
        obj, tally = self.stat(path), tally or TaskContext()
        size = obj.size or 0
        if size > limit:
            self.attempts(path, tally).failed(too_long(limit))
        data = bytearray(size)
        with _FileBody(self, obj, 0, size, tally) as body:
            body.readinto(memoryview(data))
        return bytes(data)

    def listdir(self, path: str = "") -> list[str] | None:
        full = self.resolve(path)

        def names() -> list[str] | None:
            try:
                with os.scandir(full) as entries:
                    return sorted(entry.name + "/" * entry.is_dir() for entry in entries)
            except PermissionError:
                return None

        return self.attempts(path, TaskContext()).run(names)

    def open_range(
        self, obj: StoredObject, start: int, stop: int, tally: TaskContext, avoid: Collection[str] = ()
    ) -> Body:
        return _FileBody(self, obj, start, stop, tally, direct=self.policy.direct_io)

    def gather(
        self, obj: StoredObject, start: int, run: int, stride: int, into: memoryview, tally: TaskContext
    ) -> None:
        # Never direct: the ranks on this host each want a part of the same pages.
        with _FileBody(self, obj, start, start + (len(into) // run - 1) * stride + run, tally) as body:
            body.gather(run, stride, into)

    def resolve(self, path: str) -> str:
        check_path(self.location, path)
        return f"{self.location.url}/{path}"

    def attempts(self, path: str, context: TaskContext, span: tuple[int, int] | None = None) -> Attempts:
        return Attempts(self.policy, context, describe(self.location, path, span))


def _found(path: str, status: os.stat_result) -> StoredObject:
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(path)
    if not stat.S_ISREG(status.st_mode):
        raise Fault("it is not a regular file")
    return StoredObject(path, status.st_size, file_version(status))


class _FileBody(Body):
    """Holds its own descriptor, so none outlives a load, and counts when it is closed."""

    def __init__(
        self,
        storage: LocalStorage,
        obj: StoredObject,
        start: int,
        stop: int,
        context: TaskContext,
        direct: bool = False,
    ) -> None:
        self.origin = storage.origin
        self._obj, self._context, self._path = obj, context, storage.resolve(obj.path)
        self._at, self._stop = start, stop
        self._delivered, self._seconds = 0, 0.0
        self._attempts = storage.attempts(obj.path, context, (start, stop))
        self._fd = -1
        self._direct: DirectReader | None = None
        self._attempts.run(self._open)
        if direct and is_cold(self._fd, self._status.st_dev, start, stop):
            self._direct = DirectReader.start(self._fd, stop)

    def readinto(self, view: memoryview) -> None:
        size, began = len(view), time.perf_counter()
        if self._at + size > self._stop:
            raise ValueError("The view reaches past the end of the range.")
        self._context.check()
        try:
            done = (
                self._direct.readinto(view, self._at)
                if self._direct
                else os.preadv(self._fd, (view,), self._at)
            )
        except OSError:
            done = 0
        if done < size:
            self._end_direct()  # a refusal may only show on the first read
            self._attempts.progressed()
            self._attempts.run(lambda: self._read_rest(view, done))
        self._at += size
        self._delivered += size
        self._seconds += time.perf_counter() - began

    def gather(self, run: int, stride: int, into: memoryview) -> None:
        began = time.perf_counter()
        mappable = filesystem_type(self._status.st_dev) in MAPPABLE
        if not (mappable and copy_mapped(self._fd, self._at, run, stride, into)):
            narrow(self.readinto, run, stride, into)
        self._delivered, self._seconds = len(into), time.perf_counter() - began

    def close(self) -> None:
        if self._fd < 0:
            return
        count_read(self._context, self.origin, self._delivered, self._seconds)
        try:
            self._end_direct()
            if self._delivered:
                self._attempts.run(self._check_unchanged)
        finally:
            os.close(self._fd)
            self._fd = -1

    def _end_direct(self) -> None:
        direct, self._direct = self._direct, None
        if direct:
            direct.close()

    def _open(self) -> None:
        self._context.add(REQUESTS)
        # Without O_NONBLOCK, a named pipe in the file's place would hang the open.
        fd = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            self._status = os.fstat(fd)
            planned, found = self._obj, _found(self._obj.path, self._status)
            if planned.size not in (None, found.size):
                raise changed(planned, found)
            if planned.version and not same_version(planned.version, str(found.version)):
                raise changed(planned, found)
            if self._status.st_size < self._stop:
                raise too_short(self._status.st_size)
        except BaseException:
            os.close(fd)
            raise
        if self._fd >= 0:
            os.close(self._fd)
        self._fd, self._obj = fd, found

    def _read_rest(self, view: memoryview, done: int) -> None:
        try:
            while done < len(view):
                count = os.preadv(self._fd, (view[done:],), self._at + done)
                if not count:
                    self._check_unchanged()
                    raise too_short(self._at + done)
                done += count
        except OSError as error:
            if classify(error).cause:
                self._open()  # a network filesystem's handle may have gone stale
            raise

    def _check_unchanged(self) -> None:
        found = _found(self._obj.path, os.fstat(self._fd))
        if found != self._obj:
            raise changed(self._obj, found)
