"""One reader's work: fetch a request's pieces, from the cache or storage, verify them and place them."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from time import perf_counter

import numpy as np

from dask_weights.boxes import extent, selection, whole
from dask_weights.checkpoint.index import digest
from dask_weights.dtypes import DTYPES, as_bytes
from dask_weights.errors import CancelledError, IntegrityError, WeightsError
from dask_weights.memory.destination import Writer
from dask_weights.planning.reads import Target, clipped
from dask_weights.planning.slices import Slices
from dask_weights.storage.base import StoredObject
from dask_weights.tally import CACHE_BYTES, CACHE_HITS, CACHE_MISSES, RETRY, SECONDS, VERIFIED_BYTES, Tally
from dask_weights.transfer.pieces import Piece, requests_of
from dask_weights.transfer.placing import count_placed, place
from dask_weights.transfer.source import Source

_VERIFY_SECONDS, _READ_SECONDS = SECONDS + "verify", SECONDS + "read"


class Fetcher:
    """Belongs to one thread, like its writer."""

    def __init__(
        self,
        source: Source,
        objects: Mapping[int, StoredObject],
        slices: Slices,
        writer: Writer,
        tally: Tally,
    ) -> None:
        self.source, self.objects, self.slices, self.writer, self.tally = (
            source,
            objects,
            slices,
            writer,
            tally,
        )
        self.storage = source.connect()
        self.cache = None
        if source.cache_dir is not None:
            from dask_weights.transfer.cache import open_cache

            self.cache = open_cache(os.path.expanduser(source.cache_dir), source.tuning.cache_bytes)

    def fetch(self, request: list[Piece]) -> None:
        self.piece = first = request[0]
        try:
            if first.order.tensor.codec is not None:
                self._decode(first)
            elif first.gather is not None:
                obj, (run, stride) = self.objects[first.object], first.gather
                self._land(
                    first, lambda view: self.storage.gather(obj, first.start, run, stride, view, self.tally)
                )
            elif self.cache is None:
                self._download(request)
            else:
                lacking = [piece for piece in request if not self._from_cache(piece)]
                for rest in requests_of(lacking, self.source.tuning.request_bytes):
                    self._download(rest)
        except CancelledError:
            raise
        except WeightsError as error:
            order = self.piece.order
            where = f"Rank {order.targets[0].rank} cannot load {order.tensor.name!r}"
            raise type(error)(f"{where}. {error}") from None

    def _download(self, request: list[Piece]) -> None:
        self.piece, last = request[0], request[-1]
        obj = self.objects[last.object]
        damaged = []
        with self.storage.open_range(obj, self.piece.start, last.start + last.length, self.tally) as body:
            for piece in request:
                if not self._land(piece, body.readinto):
                    damaged.append((piece, body.origin))
        for piece, origin in damaged:
            self._download_again(piece, obj, {origin})

    def _download_again(self, piece: Piece, obj: StoredObject, suspects: set[str]) -> None:
        self.piece, stop = piece, piece.start + piece.length
        # Every mirror gets a turn, however few the retries.
        attempts = max(self.source.policy.retries, len(self.source.mirrors))
        for _ in range(attempts):
            self.tally.add(RETRY + "digest")
            with self.storage.open_range(obj, piece.start, stop, self.tally, avoid=suspects) as body:
                if self._land(piece, body.readinto):
                    return
                suspects.add(body.origin)
        raise IntegrityError(
            f"Bytes {piece.start}:{stop} of {obj.path} in {self.source.location.label} did not match their "
            f"digest (reads: {attempts + 1}). The store is damaged, or it changed while it was being "
            "read: load again, restore that object or convert again."
        )

    def _decode(self, piece: Piece) -> None:
        from dask_weights.checkpoint.codecs import read_encoded

        tensor = piece.order.tensor
        assert tensor.chunks is not None
        values = read_encoded(
            self.storage, tensor, self.objects[piece.object], tensor.chunks[piece.row], self.tally
        )
        targets = list(clipped(piece.order.targets, piece.box))
        place(self.writer, targets, piece.box, values)
        count_placed(piece.order, targets, self.slices, self.tally)

    def _land(self, piece: Piece, fill: Callable[[memoryview], object]) -> bool:
        """Read a piece from storage into place. False if its digest is wrong."""
        targets, view, staged = self._room_for(piece)
        fill(view)
        key = self._cache_key(piece)
        # What goes into the cache under a digest must have that digest, whatever this load asked for.
        if piece.digest is not None and (self.source.verify or key) and not self._is_intact(piece, view):
            return False
        if key and self.cache:
            self.cache.put(key, view, key if key == piece.digest else None)
        self._place(piece, targets, staged)
        return True

    def _from_cache(self, piece: Piece) -> bool:
        key = self._cache_key(piece)
        if not key or not self.cache:
            return False
        targets, view, staged = self._room_for(piece)
        began = perf_counter()
        found = self.cache.get(key, view)
        self.tally.add(_READ_SECONDS, perf_counter() - began)
        if found is not None and piece.digest is not None and not self._is_intact(piece, view, found):
            self.cache.discard(key)
            found = None
        self.tally.add(CACHE_MISSES if found is None else CACHE_HITS)
        if found is not None:
            self.tally.add(CACHE_BYTES, piece.length)
            self._place(piece, targets, staged)
        return found is not None

    def _cache_key(self, piece: Piece) -> bytes | None:
        if self.cache is None:
            return None
        if piece.digest is not None:
            padded = piece.shape != extent(piece.box)
            return (
                digest(piece.digest + repr((piece.shape, extent(piece.box))).encode())
                if padded
                else piece.digest
            )
        obj = self.objects[piece.object]
        if obj.version is None:  # nothing would tell this file from the next one of that name
            return None
        return digest(repr((self.source.location.label, *obj, piece.start, piece.length)).encode())

    def _room_for(self, piece: Piece) -> tuple[list[Target], memoryview, np.ndarray | None]:
        """The piece's targets and the memory to read it into: its final place, or else a staged array."""
        self.piece = piece
        self.tally.check()
        dtype = piece.order.tensor.dtype
        targets = list(clipped(piece.order.targets, piece.box))
        if len(targets) == 1:
            _, position, box, offset = targets[0]
            if extent(box) == piece.shape and self.slices[position].dtype == dtype:
                window = self.writer.window(position, offset, piece.shape)
                if window is not None:
                    return targets, window, None
        scratch = self.writer.scratch(piece.length)
        return targets, scratch.data, scratch.view(DTYPES[dtype]).reshape(piece.shape)

    def _is_intact(self, piece: Piece, view: memoryview, known: bytes | None = None) -> bool:
        began = perf_counter()
        valid = extent(piece.box)
        if valid != piece.shape:
            padded = np.frombuffer(view, DTYPES[piece.order.tensor.dtype]).reshape(piece.shape)
            view, known = as_bytes(np.ascontiguousarray(padded[selection(whole(valid))])), None
        intact = (known or digest(view)) == piece.digest
        self.tally.add(_VERIFY_SECONDS, perf_counter() - began)
        if intact:
            self.tally.add(VERIFIED_BYTES, piece.length)
        return intact

    def _place(self, piece: Piece, targets: list[Target], staged: np.ndarray | None) -> None:
        if staged is not None:
            place(self.writer, targets, piece.box, staged)
        count_placed(piece.order, targets, self.slices, self.tally)
