"""The memfd behind a named model's shard, and the lock on it that says who is attached.

The file holds the arena's bytes if they are on the host, then a listing of what they are. An attacher
takes a shared `flock`, which the kernel drops however the attacher ends. The owner holds the exclusive
lock whenever the bytes are not to be seen.
"""

from __future__ import annotations

import fcntl
import io
import json
import operator
import os
import socket
import struct
import threading
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from dask_weights.errors import DeviceError, ModelStateError
from dask_weights.memory.shared.memfd import boot_id, create_memfd, open_memfd
from dask_weights.models.slices import Layout, Part, Slices, TensorSlice

_LENGTHS = struct.Struct("<QQ")  # of the header and of the slice table; zero once released


class SharedFile:
    """The owner's side. The listing starts at byte `reserved`."""

    def __init__(self, reserved: int) -> None:
        if not hasattr(os, "memfd_create"):
            raise DeviceError("A named model needs Linux's shared memory. Load it without a name.")
        self._reserved = reserved
        self._lock = threading.Lock()
        self._published = False
        try:
            self.file, self._name = create_memfd(reserved + _LENGTHS.size)
            fcntl.flock(self.file, fcntl.LOCK_EX)
        except OSError as error:
            raise DeviceError(
                f"Cannot create shared memory: {error}. Load the model without a name."
            ) from error

    def publish(
        self, slices: Slices, rank: int, layout: Layout, config: Mapping[str, Any] | None, **device: Any
    ) -> dict[str, Any]:
        with self._lock:
            # While it is published, attachers may be reading the listing, and the bytes cannot have changed.
            if not self._published:
                header = _encode({"rank": rank, "layout": asdict(layout), "config": config, **device})
                table = _encode([_row(piece) for piece in slices])
                self._write(_LENGTHS.pack(len(header), len(table)) + header + table)
                fcntl.flock(self.file, fcntl.LOCK_UN)
                self._published = True
        return {
            "rank": int(rank),
            "host": socket.gethostname(),
            "boot": boot_id(),
            "user": os.geteuid(),
            "pid": os.getpid(),
            "fd": self.file.fileno(),
            "name": self._name,
            "listing": self._reserved,
        }

    def withdraw(self) -> None:
        with self._lock:
            if self.file.closed:
                return
            if not _try_lock(self.file, fcntl.LOCK_EX):
                raise ModelStateError(
                    "A process is attached to this model and would see its weights change. Let it drop the "
                    "shard and every array taken from it, or load the new weights under another name."
                )
            self._published = False

    def close(self, keep: object = None) -> None:
        """Turn new attachers away. `keep` stays alive until those already attached have gone."""
        with self._lock:
            if self.file.closed:
                return
            self._write(_LENGTHS.pack(0, 0))
            if keep is not None and not _try_lock(self.file, fcntl.LOCK_EX):
                waiting = io.FileIO(os.dup(self.file.fileno()))
                name = "dask-weights-deferred-free"
                threading.Thread(target=_outlast, args=(waiting, keep), name=name, daemon=True).start()
            self.file.close()

    def _write(self, listing: bytes) -> None:
        done = 0
        while done < len(listing):
            done += os.pwrite(self.file.fileno(), listing[done:], self._reserved + done)


class AttachedFile:
    """An attacher's side: the locked file, its header, and its slice table, which is read on demand."""

    def __init__(self, handle: Mapping[str, Any]) -> None:
        self._rank = handle["rank"]
        self.file = _open(handle)
        try:
            if not _try_lock(self.file, fcntl.LOCK_SH):
                raise ModelStateError(
                    f"Cannot attach to rank {self._rank}: its model is being reloaded or unloaded. Try again."
                )
            header_bytes, table_bytes = _LENGTHS.unpack(self._read(_LENGTHS.size, handle["listing"]))
            if not header_bytes:
                raise _gone(handle)
            start = handle["listing"] + _LENGTHS.size
            self.header = json.loads(self._read(header_bytes, start))
            self._table = (table_bytes, start + header_bytes)
        except BaseException:
            self.file.close()
            raise

    def layout(self) -> Layout:
        sizes = self.header["layout"]
        return Layout(**sizes | {"capacities": sizes["capacities"] and tuple(sizes["capacities"])})

    def slices(self) -> Slices:
        return Slices([_slice(*row) for row in json.loads(self._read(*self._table))])

    def _read(self, nbytes: int, start: int) -> bytes:
        return os.pread(self.file.fileno(), nbytes, start)

    def __del__(self) -> None:
        if hasattr(self, "file"):
            self.file.close()


def _open(handle: Mapping[str, Any]) -> io.FileIO:
    refused = f"Cannot attach to rank {handle['rank']}"
    if handle["boot"] != boot_id():
        raise DeviceError(
            f"{refused}: it is on host {handle['host']}, and this is {socket.gethostname()}. "
            "Attach from a process on that host."
        )
    if handle["user"] != os.geteuid():
        raise DeviceError(
            f"{refused}: its worker runs as user {handle['user']}, and this process as user {os.geteuid()}. "
            "Attach as the worker's user."
        )
    try:
        file = open_memfd(handle["pid"], handle["fd"], handle["name"])
    except OSError as error:
        raise DeviceError(
            f"{refused}: {error}. This process must be allowed to read the worker's entry in /proc."
        ) from error
    if file is None:
        raise _gone(handle)
    return file


def _gone(handle: Mapping[str, Any]) -> ModelStateError:
    return ModelStateError(
        f"Cannot attach to rank {handle['rank']}: process {handle['pid']} no longer holds it. The model was "
        "unloaded, its worker has died, or the worker is in another PID namespace (container)."
    )


def _try_lock(file: io.FileIO, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _outlast(file: io.FileIO, keep: object) -> None:
    with file:
        fcntl.flock(file, fcntl.LOCK_EX)


def _encode(value: Any) -> bytes:
    return json.dumps(
        value, default=lambda v: dict(v) if isinstance(v, Mapping) else operator.index(v)
    ).encode()


def _row(piece: TensorSlice) -> tuple:
    return (
        piece.name,
        piece.rank,
        piece.dtype,
        piece.stored_shape,
        piece.shape,
        piece.parts,
        piece.add_after_reduce,
    )


def _slice(
    name: str, rank: int, dtype: str, stored: list, shape: list, parts: list, add: bool
) -> TensorSlice:
    boxes = tuple([Part(tuple(map(tuple, box)), tuple(offset)) for box, offset in parts])
    return TensorSlice(name, rank, dtype, tuple(stored), tuple(shape), boxes, add)
