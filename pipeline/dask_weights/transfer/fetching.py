"""One reader's work: fetch a request's pieces, from the cache or storage, verify them and place them."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np

from dask_weights.boxes import Shape, extent, selection, whole
from dask_weights.checkpoint.index import DIGEST_BYTES, digest, running_digest
from dask_weights.dtypes import OPAQUE, as_bytes
from dask_weights.errors import CancelledError, IntegrityError, WeightsError
from dask_weights.memory.destination import Writer
from dask_weights.models.slices import Slices
from dask_weights.planning.reads import Target, clipped
from dask_weights.progress import (
    CACHE_BYTES,
    CACHE_HITS,
    CACHE_MISSES,
    RETRY,
    SECONDS,
    VERIFIED_BYTES,
    TaskContext,
)
from dask_weights.storage.base import StoredObject
from dask_weights.transfer.pieces import Piece, requests_of
from dask_weights.transfer.placing import count_placed, place
from dask_weights.transfer.source import Source

# Read from the page cache at a time. With its source it fits a core's own cache, where hashing is fastest.
_STEP_BYTES = 256 << 10


class _Landing(NamedTuple):
    """What becomes of a piece.

    A megabyte passing through the CPU's caches evicts the interpreter's own data, so Python runs several
    times slower between two reads. All that can be is therefore worked out before a request's first.
    """

    piece: Piece
    targets: list[Target]
    window: memoryview | None  # its final place, if it can be read straight there
    valid: Shape | None  # the part of a padded chunk that holds values
    key: bytes | None  # in the cache
    checked: bool


class Fetcher:
    """Belongs to one thread, like its writer."""

    def __init__(
        self,
        source: Source,
        objects: Mapping[int, StoredObject],
        slices: Slices,
        writer: Writer,
        context: TaskContext,
        warm: bool,
    ) -> None:
        self.source, self.objects, self.slices = source, objects, slices
        self.writer, self.context, self.warm = writer, context, warm
        self.storage = source.connect()
        self.cache = None
        if source.cache_dir is not None:
            from dask_weights.transfer.cache import open_cache

            self.cache = open_cache(os.path.expanduser(source.cache_dir), source.tuning.cache_bytes)
        self._verified, self._verify_seconds = 0, 0.0

    def fetch(self, request: list[Piece]) -> None:
        self._piece = first = request[0]  # the one that an error is about
        landings = [self._landing(piece) for piece in request]
        try:
            if first.order.tensor.codec is not None:
                self._decode(landings[0])
            elif first.gather is not None:
                gather = partial(self.storage.gather, self.objects[first.object], first.start, *first.gather)
                self._land(landings[0], partial(gather, tally=self.context))
            elif self.cache is None:
                self._download(landings)
            else:
                self._download_uncached(landings)
        except CancelledError:
            raise
        except WeightsError as error:
            order = self._piece.order
            where = f"Rank {order.targets[0].rank} cannot load {order.tensor.name!r}"
            raise type(error)(f"{where}. {error}") from None
        count_placed([(each.piece.order, each.targets) for each in landings], self.slices, self.context)
        if self._verified:
            self.context.add(VERIFIED_BYTES, self._verified)
            self.context.add(SECONDS + "verify", self._verify_seconds)
            self._verified, self._verify_seconds = 0, 0.0

    def _landing(self, piece: Piece) -> _Landing:
        tensor, valid = piece.order.tensor, extent(piece.box)
        targets, window = list(clipped(piece.order.targets, piece.box)), None
        if len(targets) == 1 and tensor.codec is None:
            _, position, box, offset = targets[0]
            if box == piece.box and valid == piece.shape and self.slices[position].dtype == tensor.dtype:
                window = self.writer.window(position, offset, valid)
        key = None if self.cache is None else self._cache_key(piece, valid)
        # What goes into the cache under a digest must have that digest, whatever this load asked for.
        checked = piece.digest is not None and (self.source.verify or key is not None)
        return _Landing(piece, targets, window, None if valid == piece.shape else valid, key, checked)

    def _download(self, landings: list[_Landing]) -> None:
        self._piece, last = landings[0].piece, landings[-1].piece
        obj = self.objects[last.object]
        with self.storage.open_range(obj, self._piece.start, last.start + last.length, self.context) as body:
            damaged = [(each, body.origin) for each in landings if not self._land(each, body.readinto)]
        for landing, origin in damaged:
            self._download_again(landing, obj, {origin})

    def _download_again(self, landing: _Landing, obj: StoredObject, suspects: set[str]) -> None:
        self._piece = piece = landing.piece
        stop = piece.start + piece.length
        # Every mirror gets a turn, however few the retries.
        attempts = max(self.source.policy.retries, len(self.source.mirrors))
        for _ in range(attempts):
            self.context.add(RETRY + "digest")
            with self.storage.open_range(obj, piece.start, stop, self.context, avoid=suspects) as body:
                if self._land(landing, body.readinto):
                    return
                suspects.add(body.origin)
        raise IntegrityError(
            f"Bytes {piece.start}:{stop} of {obj.path} in {self.source.location.label} did not match their "
            f"digest (reads: {attempts + 1}). The store is damaged, or it changed while it was being "
            "read: load again, restore that object or convert again."
        )

    def _download_uncached(self, landings: list[_Landing]) -> None:
        lacking = {id(each.piece): each for each in landings if not self._from_cache(each)}
        for request in requests_of(
            [each.piece for each in lacking.values()], self.source.tuning.request_bytes
        ):
            self._download([lacking[id(piece)] for piece in request])

    def _decode(self, landing: _Landing) -> None:
        from dask_weights.checkpoint.codecs import read_encoded

        piece, tensor = landing.piece, landing.piece.order.tensor
        assert tensor.chunks is not None
        obj, chunk = self.objects[piece.object], tensor.chunks[piece.row]
        place(
            self.writer,
            landing.targets,
            piece.box,
            read_encoded(self.storage, tensor, obj, chunk, self.context),
        )

    def _land(self, landing: _Landing, fill: Callable[[memoryview], object]) -> bool:
        """Read a piece from storage into place. False if its digest is wrong."""
        self._piece, _, view, valid, key, checked = landing
        staged = found = None
        if view is None:
            view, staged = self._stage(self._piece)
        if self.warm and checked and valid is None:
            found = self._fill_and_hash(view, fill)
        else:
            fill(view)
        if checked and not self._is_intact(landing, view, found):
            return False
        if key and self.cache:
            self.cache.put(key, view, key if key == self._piece.digest else None)
        if staged is not None:
            place(self.writer, landing.targets, self._piece.box, staged)
        return True

    def _fill_and_hash(self, view: memoryview, fill: Callable[[memoryview], object]) -> bytes:
        found = []
        for chunk in _chunks(self._piece, view):
            running = running_digest()
            for at in range(0, len(chunk), _STEP_BYTES):
                step = chunk[at : at + _STEP_BYTES]
                fill(step)
                began = perf_counter()
                running.update(step)
                self._verify_seconds += perf_counter() - began
            found.append(running.digest())
        return b"".join(found)

    def _from_cache(self, landing: _Landing) -> bool:
        piece, targets, window, _, key, checked = landing
        if not key or not self.cache:
            return False
        self.context.check()
        view, staged = self._stage(piece) if window is None else (window, None)
        began = perf_counter()
        found = self.cache.get(key, view)
        self.context.add(SECONDS + "read", perf_counter() - began)
        if found is not None and checked and not self._is_intact(landing, view, found):
            self.cache.discard(key)
            found = None
        self.context.add(CACHE_MISSES if found is None else CACHE_HITS)
        if found is not None:
            self.context.add(CACHE_BYTES, piece.length)
            if staged is not None:
                place(self.writer, targets, piece.box, staged)
        return found is not None

    def _cache_key(self, piece: Piece, valid: Shape) -> bytes | None:
        if piece.digest is not None:
            padded = piece.shape != valid
            return digest(piece.digest + repr((piece.shape, valid)).encode()) if padded else piece.digest
        obj = self.objects[piece.object]
        if obj.version is None:  # nothing would tell this file from the next one of that name
            return None
        return digest(repr((self.source.location.label, *obj, piece.start, piece.length)).encode())

    def _stage(self, piece: Piece) -> tuple[memoryview, np.ndarray]:
        scratch = self.writer.scratch(piece.length)
        return scratch.data, np.ndarray(piece.shape, OPAQUE[piece.order.tensor.dtype], scratch)

    def _is_intact(self, landing: _Landing, view: memoryview, known: bytes | None = None) -> bool:
        began, piece = perf_counter(), landing.piece
        if landing.valid is not None:
            padded = np.frombuffer(view, OPAQUE[piece.order.tensor.dtype]).reshape(piece.shape)
            view, known = as_bytes(np.ascontiguousarray(padded[selection(whole(landing.valid))])), None
        found = known or b"".join(map(digest, _chunks(piece, view)))
        intact = found == piece.digest
        self._verify_seconds += perf_counter() - began
        if intact:
            self._verified += piece.length
        return intact


def _chunks(piece: Piece, view: memoryview) -> list[memoryview]:
    assert piece.digest is not None
    size = len(view) * DIGEST_BYTES // len(piece.digest)
    return [view[at : at + size] for at in range(0, len(view), size)]
