"""Opens a checkpoint together with those of its mirrors that hold the same contents."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dask_weights.checkpoint.compare import MismatchError, compare
from dask_weights.checkpoint.formats import open_checkpoint
from dask_weights.checkpoint.index import Checkpoint
from dask_weights.config import WeightLoadingConfig
from dask_weights.errors import ConfigError, SourceChangedError, StorageError, WeightsError
from dask_weights.storage.base import Mirror, Policy
from dask_weights.storage.secrets import label_of
from dask_weights.storage.sources import MIRROR_OPTIONS, same_service

# A mirror that is down should cost planning a moment, not the whole retry budget.
PLANNING_RETRIES = 3


def open_mirrored(loading: WeightLoadingConfig) -> Checkpoint:
    """A mirror that is down or differs is left out, and a note says why."""
    copies = list(_copies(loading))
    if len(copies) == 1:
        return open_checkpoint(loading)
    checkpoint, spare, notes = _open_first(copies)
    with ThreadPoolExecutor(len(copies), "weights-mirrors") as pool:
        results = list(pool.map(lambda copy: _check(checkpoint, copy), spare))
    return dataclasses.replace(
        checkpoint,
        mirrors=tuple(mirror for mirror, _ in results if mirror),
        notes=(*checkpoint.notes, *notes, *(note for _, note in results)),
    )


def _copies(loading: WeightLoadingConfig) -> Iterator[WeightLoadingConfig]:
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
    yield dataclasses.replace(loading, mirrors=(), storage_options=shared)
    for name, url in urls.items():
        options = own.get(name, shared if same_service(str(loading.source), url) else {})
        yield dataclasses.replace(loading, source=url, mirrors=(), storage_options=options)


def _open_first(copies: list[WeightLoadingConfig]) -> tuple[Checkpoint, list[WeightLoadingConfig], list[str]]:
    failures: list[WeightsError] = []
    for position, copy in enumerate(copies):
        try:
            checkpoint = open_checkpoint(copy)
        except WeightsError as error:
            # A source that answers and is wrong is the user's to look at; a mirror could be any older model.
            if not position and (
                isinstance(error, SourceChangedError) or not isinstance(error, StorageError)
            ):
                raise
            failures.append(error)
        else:
            notes = [f"{error} The mirror {checkpoint.location.label} serves instead." for error in failures]
            return checkpoint, copies[position + 1 :], notes
    raise type(failures[0])(
        " No mirror could stand in: ".join([str(failures[0]), " ".join(map(str, failures[1:]))])
    )


def _check(checkpoint: Checkpoint, copy: WeightLoadingConfig) -> tuple[Mirror | None, str]:
    label = label_of(str(copy.source))
    brief = dataclasses.replace(copy, retries=min(copy.max_retries, PLANNING_RETRIES))
    try:
        other = open_checkpoint(brief)
        how = compare(checkpoint, other, Policy.of(copy))
    except MismatchError as error:
        return None, f"The mirror {label} is not used, as it holds other contents: {error}."
    except WeightsError as error:
        return None, f"The mirror {label} is not used. {error}"
    # Objects without a version or another name need no entry, which keeps a store's tasks small.
    objects = {
        ours.path: theirs
        for ours, theirs in zip(checkpoint.objects, other.objects, strict=True)
        if theirs.version is not None or theirs.path != ours.path
    }
    return Mirror(other.location, objects), f"The mirror {label} matches {how}."
