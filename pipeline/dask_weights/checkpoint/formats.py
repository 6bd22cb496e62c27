"""Tell a source's format and open it as a chunk index."""

from __future__ import annotations

from dask_weights.checkpoint.file_sets import named_set
from dask_weights.checkpoint.folder import Folder
from dask_weights.checkpoint.index import Checkpoint
from dask_weights.checkpoint.refusals import refuse_known
from dask_weights.checkpoint.safetensors import open_safetensors, open_set
from dask_weights.config import WeightLoadingConfig
from dask_weights.errors import CheckpointError


def open_checkpoint(loading: WeightLoadingConfig) -> Checkpoint:
    folder = Folder(loading)
    checkpoint = open_safetensors(folder)
    if checkpoint is None:
        refuse_known(folder)
        if folder.file is None:
            raise CheckpointError(f"Found no checkpoint in {folder.label()}.")
        checkpoint = open_set(folder, named_set(folder, folder.file))
    return checkpoint
