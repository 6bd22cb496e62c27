"""A checkpoint's mirrors, and whether each holds the same bytes, found without reading them through."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from dask_weights.checkpoint.index import Checkpoint, StoredTensor
from dask_weights.config import WeightLoadingConfig
from dask_weights.errors import CheckpointError, ConfigError, NotFoundError, WeightsError
from dask_weights.progress import TaskContext
from dask_weights.storage.base import CompressedObject, Mirror, Policy
from dask_weights.storage.secrets import label_of
from dask_weights.storage.sources import MIRROR_OPTIONS, connect, same_service

T = TypeVar("T")
Span = tuple[int, int, int]  # object, start, stop

WHOLE_BYTES = 4 << 20  # a file up to this size is compared whole
SAMPLE_BYTES = 16 << 10
READERS = 32
# A mirror that is down should cost planning a moment, not the whole retry budget.
PLANNING_RETRIES = 3


class MismatchError(CheckpointError):
    """Two checkpoints differ."""


def copies_of(loading: WeightLoadingConfig) -> list[WeightLoadingConfig]:
    """The source and then each mirror, with only the options that are its to have."""
    shared: dict[str, Any] = dict(loading.storage_options or {})
    own = shared.pop(MIRROR_OPTIONS, None) or {}
    if not isinstance(own, Mapping) or not all(isinstance(options, Mapping) for options in own.values()):
        raise ConfigError("storage_options['mirrors'] must map a mirror's URL to its own options.")
    own = {str(url).rstrip("/"): options for url, options in own.items()}
    urls = {str(url).rstrip("/"): str(url) for url in loading.mirrors}
    if unknown := own.keys() - urls.keys():
        raise ConfigError(
            f"storage_options['mirrors'] names {label_of(min(unknown))}, which is not in mirrors."
        )
    copies = [loading.without_mirrors()]
    for name, url in urls.items():
        options = own.get(name, shared if same_service(str(loading.source), url) else {})
        copies.append(dataclasses.replace(loading, source=url, mirrors=(), storage_options=options))
    return copies


def check_mirror(
    checkpoint: Checkpoint, copy: WeightLoadingConfig, open_copy: Callable[[WeightLoadingConfig], Checkpoint]
) -> tuple[Mirror | None, str]:
    """The copy as a mirror of `checkpoint`, or None if it cannot serve; and a note that says which."""
    label = label_of(str(copy.source))
    brief = dataclasses.replace(copy, retries=min(copy.max_retries, PLANNING_RETRIES))
    try:
        other = open_copy(brief)
        how = compare(checkpoint, other, Policy.of(copy))
    except MismatchError as error:
        return None, f"The mirror {label} is not used, as it holds other contents: {error}."
    except WeightsError as error:
        return None, f"The mirror {label} is not used. {error}"
    # Objects that are equal and have no version need no entry, which keeps a store's tasks small.
    objects = {
        ours.path: theirs
        for ours, theirs in zip(checkpoint.objects, other.objects, strict=True)
        if theirs.version is not None or theirs != ours._replace(version=None)
    }
    mirror = Mirror(other.location, objects, other.fingerprint != checkpoint.fingerprint, other.root)
    return mirror, f"The mirror {label} matches {how}."


def compare(ours: Checkpoint, theirs: Checkpoint, policy: Policy) -> str:
    """How they were found to match, to follow the word "matches"; or MismatchError."""
    if ours.format == theirs.format == "store" and _is_recoded(ours, theirs):
        return "by the digests of its decoded chunks"
    if (ours.format, ours.fingerprint) != (theirs.format, theirs.fingerprint):
        raise MismatchError("its manifest or headers differ")
    if [obj.size for obj in ours.objects] != [obj.size for obj in theirs.objects]:
        raise MismatchError("its files differ in number or size")
    if ours.format == "store":
        return "by the digests in its manifest"
    # Fine-tunes of one model have equal headers, so only the weights can tell them apart.
    if _places(ours) != _places(theirs):
        raise MismatchError("its tensors lie in other places")
    return _Pair(ours, theirs, policy).compare()


def _is_recoded(ours: Checkpoint, theirs: Checkpoint) -> bool:
    """Whether two stores differ in their compression and in nothing else."""

    def outline(store: Checkpoint) -> tuple:
        grids = [(t.name, t.chunk_shape) for t in store.tensors.values()]
        paths = [obj.path for obj in store.objects]
        return json.dumps(store.config), store.side_digests, store.annotations, grids, paths, _places(store)

    return (
        ours.fingerprint != theirs.fingerprint
        and not (ours.bases or theirs.bases)
        and any(isinstance(obj, CompressedObject) for obj in (*ours.objects, *theirs.objects))
        and outline(ours) == outline(theirs)
    )


def _places(checkpoint: Checkpoint) -> dict[str, list[tuple]]:
    return {
        name: [
            (t.dtype, t.shape, t.object, t.offset, t.codec, None if t.chunks is None else t.chunks.tobytes())
            for t in tensor.stored
        ]
        for name, tensor in checkpoint.tensors.items()
    }


class _Pair:
    def __init__(self, ours: Checkpoint, theirs: Checkpoint, policy: Policy) -> None:
        self._sides = [(connect(side.location, policy), side.objects) for side in (ours, theirs)]
        self._ours, self._context = ours, TaskContext()

    def compare(self) -> str:
        stored = [each for tensor in self._ours.tensors.values() for each in tensor.stored]
        flat = [tensor for tensor in stored if tensor.chunks is None and tensor.nbytes]
        chunked = [tensor for tensor in stored if tensor.chunks is not None]
        files = sorted({tensor.object for tensor in flat})
        proven = {file for file, same in zip(files, self._each(self._prove, files), strict=True) if same}
        self._each(
            self._compare_span, _joined([s for t in flat if t.object not in proven for s in _samples(t)])
        )
        self._each(
            self._compare_chunk, sorted({span for tensor in chunked for span in _sample_chunks(tensor)})
        )
        if len(proven) == len(files) and not chunked:
            return "by the whole contents or the hash of every file"
        return "by samples of every tensor; a change between the samples would go unseen (a store is exact)"

    def _each(self, work: Callable[[T], bool | None], items: Sequence[T]) -> list[bool | None]:
        pool = ThreadPoolExecutor(READERS, "weights-mirrors")
        try:
            return list(pool.map(work, items))
        except BaseException:
            self._context.stop.set()
            raise
        finally:
            pool.shutdown(cancel_futures=True)

    def _prove(self, file: int) -> bool:
        obj = self._ours.objects[file]
        if obj.size is not None and obj.size <= WHOLE_BYTES:
            self._compare_span((file, 0, obj.size))
            return True
        ours, theirs = (storage.content_hash(objects[file].path) for storage, objects in self._sides)
        # S3's ETags also depend on how a file was uploaded, so unequal ones prove nothing.
        if ours and theirs and ours != theirs and ours.startswith("sha256:") and theirs.startswith("sha256:"):
            raise MismatchError(f"{obj.path} has another SHA-256")
        return ours is not None and ours == theirs

    def _compare_span(self, span: Span) -> None:
        file, start, stop = span
        ours, theirs = bytearray(stop - start), bytearray(stop - start)
        for (storage, objects), into in zip(self._sides, (ours, theirs), strict=True):
            with storage.open_range(objects[file], start, stop, self._context) as body:
                body.readinto(memoryview(into))
        if ours != theirs:
            raise MismatchError(f"{self._ours.objects[file].path} differs within bytes {start}:{stop}")

    def _compare_chunk(self, span: Span) -> None:
        file, start, stop = span
        sizes = []
        for storage, objects in self._sides:
            try:
                sizes.append(objects[file].size or storage.stat(objects[file].path).size or 0)
            except NotFoundError:
                sizes.append(0)
        if sizes[0] != sizes[1]:
            raise MismatchError(f"{self._ours.objects[file].path} has another size")
        if (stop := min(stop, sizes[0])) > start:
            self._compare_span((file, start, stop))


def _samples(tensor: StoredTensor) -> Iterator[Span]:
    """Its start, middle and end. New tokens, for one, change only an embedding's last rows."""
    size = min(SAMPLE_BYTES, tensor.nbytes)
    for skip in (0, (tensor.nbytes - size) // 2, tensor.nbytes - size):
        yield tensor.object, tensor.offset + skip, tensor.offset + skip + size


def _sample_chunks(tensor: StoredTensor) -> Iterator[Span]:
    chunks = () if tensor.chunks is None else tensor.chunks.reshape(-1)
    for position in {0, len(chunks) // 2, len(chunks) - 1} if len(chunks) else ():
        file, offset, length = (int(chunks[position][field]) for field in ("object", "offset", "length"))
        yield file, offset, offset + min(length or SAMPLE_BYTES, SAMPLE_BYTES)


def _joined(spans: list[Span]) -> list[Span]:
    """One tensor's end and the next one's start make one request."""
    joined: list[Span] = []
    for file, start, stop in sorted(spans):
        if (
            joined
            and joined[-1][0] == file
            and start <= joined[-1][2]
            and stop - joined[-1][1] <= WHOLE_BYTES
        ):
            joined[-1] = (file, joined[-1][1], max(stop, joined[-1][2]))
        else:
            joined.append((file, start, stop))
    return joined
