"""The local folder from which an engine builds its config and its tokenizer."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dask_weights.api.open import OpenCheckpoint
from dask_weights.errors import CheckpointError, StorageError
from dask_weights.frameworks.engines.settings import EngineSettings


class EngineModel(NamedTuple):
    folder: str  # or the hub's repository that the engine was given
    name: str  # to serve it under; it has no credentials
    settings: EngineSettings  # with the source, and the folder as the model that it belongs to


def engine_model(model: str, revision: str | None, settings: EngineSettings) -> EngineModel:
    """What to give an engine in place of `model`, which may be any source.

    Engines read safetensors headers before they load: to learn the dtype, which layers are quantised, and
    whether a head that the config ties is stored on its own. So the folder has a header without data.
    """
    source, is_local, is_folder = (
        settings.source_of(model, revision),
        os.path.exists(model),
        os.path.isdir(model),
    )
    on_hub = "://" not in model and not is_local
    if (on_hub and source != model) or (is_folder and any(Path(model).glob("*.safetensors"))):
        return EngineModel(model, model, replace(settings, source=source, model=model))
    with settings.open(source) as checkpoint:
        side_files = checkpoint.side_files()
        files = Path(model).resolve() if is_folder and source != model else side_files
        folder = _with_header(files, checkpoint, side_files.parent)
        name = model if is_local else checkpoint.source
    return EngineModel(str(folder), name, replace(settings, source=source, model=str(folder)))


def _with_header(files: Path, checkpoint: OpenCheckpoint, parent: Path) -> Path:
    """A folder of links to `files`, named by its contents so that processes share it."""
    names = sorted(name for name in os.listdir(files) if not name.endswith(".safetensors.index.json"))
    if "config.json" not in names and "params.json" not in names:
        raise CheckpointError(
            f"{checkpoint.source} has no config.json, so no engine can build its model. Give the engine a "
            'folder that has one as its model, and this as "source" in model_loader_extra_config.'
        )
    header = _header(checkpoint)
    folder = parent / f"engine-{hashlib.sha256(repr((files, names)).encode() + header).hexdigest()[:32]}"
    if folder.is_dir():
        return folder
    file = "model.safetensors" if "config.json" in names else "consolidated.safetensors"  # as Mistral's
    draft = Path(tempfile.mkdtemp(dir=parent, prefix="draft-"))
    try:
        for name in names:
            (draft / name).symlink_to(files / name)
        (draft / file).write_bytes(len(header).to_bytes(8, "little") + header)
        (draft / f"{file}.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(checkpoint, file)}))
        draft.rename(folder)
    except OSError as error:
        if not folder.is_dir():  # or else another process was first
            raise StorageError(f"Cannot write the engine's folder {folder}: {error}.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder


def _header(checkpoint: OpenCheckpoint) -> bytes:
    entries, start = {}, 0
    for name, tensor in checkpoint.items():
        offsets = [start, start := start + tensor.nbytes]
        entries[name] = {"dtype": _code(tensor.dtype.name), "shape": tensor.shape, "data_offsets": offsets}
    return json.dumps(entries).encode()


@functools.cache
def _code(dtype: str) -> str:
    """What safetensors calls a dtype."""
    import safetensors.torch
    import torch

    [(_, entry)] = safetensors.deserialize(
        safetensors.torch.save({"": torch.empty(1, dtype=getattr(torch, dtype))})
    )
    return str(entry["dtype"])
