"""`export`: a store, or any other checkpoint, as safetensors files that the model's own library opens."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from dask_weights.batch import ByteProgress, in_bytes
from dask_weights.config import byte_count
from dask_weights.conversion.exports import check_available, write_export
from dask_weights.conversion.options import loading_options, writing_options
from dask_weights.conversion.outputs import locate_output
from dask_weights.conversion.sources import StoredSource


@dataclass(frozen=True)
class ExportResult:
    source: str
    destination: str
    tensors: int
    nbytes: int
    files: tuple[str, ...]
    seconds: float
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "files": list(self.files), "notes": list(self.notes)}


def export(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    max_shard_size: int | str = "5GB",
    progress: ByteProgress | None = None,
    destination_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> ExportResult:
    """Write a new folder of safetensors files with the config and tokenizer files.

    A `destination` that ends in `.safetensors` is written as that one file instead. `options` are those
    of `WeightLoadingConfig`, `dtype` among them.
    """
    began, max_bytes = time.perf_counter(), byte_count("max_shard_size", max_shard_size)
    loading = loading_options("export", source, options)
    target, lone = locate_output(writing_options(loading, destination, destination_options))
    check_available(target, lone)
    origin = StoredSource.open(loading)
    files, nbytes = write_export(origin, target, lone, max_bytes, in_bytes(progress))
    return ExportResult(
        origin.checkpoint.location.label,
        f"{target.label}/{lone}" if lone else target.label,
        len(origin.checkpoint.tensors),
        nbytes,
        files,
        time.perf_counter() - began,
        tuple(origin.checkpoint.notes),
    )
