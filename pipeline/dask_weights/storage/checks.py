"""What every kind of storage checks about a path and an object, and the words for what it finds."""

from __future__ import annotations

from dask_weights.errors import SourceChangedError, StorageError
from dask_weights.storage.base import Location, StoredObject
from dask_weights.storage.retries import Fault


def changed(planned: StoredObject, found: StoredObject) -> Fault:
    resized = None not in (planned.size, found.size) and planned.size != found.size
    how = f"it has {found.size} bytes, not {planned.size}" if resized else "it is another version"
    return Fault(
        f"it changed after the checkpoint was planned or written ({how}). Load again once it is complete",
        kind=SourceChangedError,
    )


def too_short(size: int) -> Fault:
    return Fault(f"it has only {size} bytes, so it is truncated. Copy or download it again")


def too_long(limit: int) -> Fault:
    return Fault(f"it is longer than the limit of {limit} bytes")


def describe(location: Location, path: str, span: tuple[int, int] | None = None) -> str:
    name = f"{location.label.rstrip('/')}/{path}" if path else location.label
    return f"read {name}" if span is None else f"read bytes {span[0]}:{span[1]} of {name}"


def check_path(location: Location, path: str) -> None:
    """Paths come from the checkpoint's own files, which must not lead a reader elsewhere."""
    if path.startswith("/") or "\0" in path or (".." in path and ".." in path.split("/")):
        raise StorageError(f"Cannot read {path!r}: it lies outside {location.label}.")
