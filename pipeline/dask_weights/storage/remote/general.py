"""The general path: any fsspec filesystem, with the checks of length and version that it leaves out."""

from __future__ import annotations

import io
import os
import posixpath
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import cached_property
from typing import Any, TypeVar

from dask_weights.progress import TaskContext
from dask_weights.storage.base import StoredObject
from dask_weights.storage.checks import changed
from dask_weights.storage.remote.transport import Stream, Transport
from dask_weights.storage.retries import STOP_POLL, TIMEOUT, Fault
from dask_weights.storage.versions import file_version

T = TypeVar("T")

# What filesystems call the field that changes with an object's contents, the most telling first.
_VERSION_FIELDS = (
    *("generation", "etag", "ETag", "md5Hash", "sha", "CRC"),
    *("mtime", "LastModified", "last_modified", "updated", "modify", "created"),
)


def await_result(future: Future[T], deadline: float, context: TaskContext) -> T:
    """The result, unless the deadline passes or the load is stopped first."""
    try:
        while not wait([future], min(STOP_POLL, deadline)).done:
            context.check()
            deadline -= STOP_POLL
            if deadline <= 0:
                raise Fault("no answer came in time", TIMEOUT)
        return future.result()
    finally:
        future.cancel()


class FsspecTransport(Transport):
    def __init__(self, opener: Callable[[], tuple[Any, str]], deadline: float, local: bool = False) -> None:
        self._opener, self._deadline, self.local = opener, deadline, local

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        return self._opener()

    def stat(self, path: str, context: TaskContext) -> StoredObject:
        return self._bounded(lambda: self._stat(path), context)

    def listdir(self, path: str, context: TaskContext) -> list[str] | None:
        fs, full = self._resolve(path)
        try:
            entries = self._bounded(lambda: fs.ls(full, detail=True), context)
        except (NotImplementedError, PermissionError):
            return None
        return sorted(
            posixpath.basename(entry["name"].rstrip("/")) + "/" * self._is_folder(entry)
            for entry in entries
            if entry["name"].rstrip("/") != full
        )

    def open(
        self, path: str, span: tuple[int, int] | None, context: TaskContext
    ) -> tuple[Stream, StoredObject]:
        before = self.stat(path, context)
        return _Fetched(lambda: self._fetch(before, span, context)), before

    def _fetch(self, before: StoredObject, span: tuple[int, int] | None, context: TaskContext) -> bytes:
        fs, full = self._resolve(before.path)
        start, end = span or (None, None)
        # One call brings the whole range and shows no progress, so it gets longer than a request.
        data = self._bounded(lambda: fs.cat_file(full, start=start, end=end), context, 2)
        if (after := self.stat(before.path, context)) != before:
            raise changed(before, after)
        if span and len(data) > span[1] - span[0]:
            raise Fault("the filesystem ignored the range. Copy the checkpoint to one that reads ranges")
        return data

    def _stat(self, path: str) -> StoredObject:
        fs, full = self._resolve(path)
        info = fs.info(full)
        if self._is_folder(info):
            raise IsADirectoryError(full)
        if self.local:
            status = os.stat(full)
            return StoredObject(path, status.st_size, file_version(status))
        version = next((str(info[name]) for name in _VERSION_FIELDS if info.get(name) is not None), None)
        return StoredObject(path, info.get("size"), version)

    def _is_folder(self, info: dict[str, Any]) -> bool:
        return os.path.isdir(info["name"]) if self.local else info["type"] == "directory"

    def _resolve(self, path: str) -> tuple[Any, str]:
        fs, root = self._opened
        full = posixpath.join(root, path) if path else root
        fs.invalidate_cache(full)  # a remembered listing would hide a new version
        return fs, full

    def _bounded(self, call: Callable[[], T], context: TaskContext, deadlines: int = 1) -> T:
        """fsspec calls cannot be interrupted, so one that hangs is left behind in its own thread."""
        if self.local:
            return call()
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=work, name="weights-fsspec", daemon=True).start()
        return await_result(future, self._deadline * deadlines, context)


class _Fetched:
    """Fetches on the first read, by when the caller has accepted the object's size and version."""

    def __init__(self, fetch: Callable[[], bytes]) -> None:
        self._fetch = fetch
        self._data: io.BytesIO | None = None

    def readinto(self, view: memoryview) -> int:
        if self._data is None:
            self._data = io.BytesIO(self._fetch())
        return self._data.readinto(view)

    def close(self) -> None:
        self._data = None
