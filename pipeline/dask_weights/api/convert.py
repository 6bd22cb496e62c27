"""`convert`: any checkpoint, or arrays in memory, as a store."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any


@dataclass(frozen=True)
class ConvertResult:
    source: str
    destination: str
    source_format: str
    tensors: int
    objects: int
    chunks: int
    nbytes: int  # of the weights, as stored
    reused_bytes: int  # the part of `nbytes` that an interrupted convert had written
    fingerprint: str
    side_files: tuple[str, ...]
    seconds: float
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "side_files": list(self.side_files), "notes": list(self.notes)}


def convert(
    source: str | os.PathLike[str] | Mapping[str, Any],
    destination: str | os.PathLike[str],
    *,
    dtype: Any = None,
    config: Any = None,
    like: str | os.PathLike[str] | None = None,
    tp_plan: Mapping[str, str] | None = None,
    client: Any = None,
    scheduler: str | None = None,
    progress: Callable[[int, int], object] | None = None,
    destination_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> ConvertResult:
    """Write `source` as a store at `destination`, or resume a convert that was interrupted there.

    `source` is a checkpoint, or a mapping of names to NumPy, CuPy or torch tensors, which must not change
    meanwhile. `config` is a mapping, a transformers config or the path of a config.json. `like` is an
    earlier store that lends its grid, config and side files, so that a reload can skip what is unchanged.
    `tp_plan` aligns the chunks of an unknown family to its cuts.

    The tasks run on `client`, `scheduler` or the current client, and otherwise on this process's threads;
    a mapping is always written by this process. `progress` is called with the bytes done and their total.
    `options` are those of `WeightLoadingConfig`; `destination_options` replace its `storage_options` for
    the destination and `like`.
    """
    # Imported here because `import dask_weights` imports this module.
    from dask_weights.conversion import (
        claims,
        jobs,
        mappings,
        outputs as targets,
        sources,
        store_plan as blueprint,
        stores,
    )
    from dask_weights.conversion.options import loading_options
    from dask_weights.errors import ConfigError
    from dask_weights.storage.base import Policy

    began, in_memory = time.perf_counter(), isinstance(source, Mapping)
    if hasattr(source, "state_dict"):
        raise ConfigError("Pass the model's state_dict(), and its config as config=.")
    loading = loading_options("convert", mappings.LABEL if in_memory else source, {**options, "dtype": dtype})
    writing = (
        loading if destination_options is None else replace(loading, storage_options=destination_options)
    )
    location, file = targets.locate_target(destination, writing)
    if file is not None:
        raise ConfigError(
            f"{location.label}/{file} names a file, and a store is a folder, such as model.zarr. "
            "To write safetensors, use `export`."
        )
    target = targets.open_target(location, Policy.of(writing))
    claims.check_available(target)

    earlier = None if like is None else blueprint.Earlier.open(replace(writing, source=like))
    origin: sources.TensorSource
    if isinstance(source, Mapping):
        origin = mappings.MappingSource(source, earlier.checkpoint.tensors if earlier else None)
    else:
        origin = sources.StoredSource.open(loading)
    given = None if config is None else blueprint.given_config(config, loading)
    planned = blueprint.draw_up(origin, loading.dtype, given, earlier, tp_plan)
    with jobs.chosen_client(client, scheduler) as cluster:
        outcome = stores.write_store(
            origin, planned, target, loading.dtype, None if in_memory else cluster, progress
        )
    return ConvertResult(
        source=origin.checkpoint.location.label,
        destination=target.label,
        source_format=origin.checkpoint.format,
        tensors=len(planned.entries),
        **outcome._asdict(),
        side_files=tuple(sorted(planned.side_files)),
        seconds=time.perf_counter() - began,
        notes=tuple(planned.notes),
    )
