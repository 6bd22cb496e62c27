"""The names under which each library looks for its weights, told from the side files that lie with them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from dask_weights.checkpoint.documents import parse_object
from dask_weights.checkpoint.index import Checkpoint
from dask_weights.checkpoint.libraries.mistral import has_native_names
from dask_weights.checkpoint.side_files import ADAPTER, CONFIG, MODULES, PARAMS

# Mistral's own code reads one file, and vLLM several too. An upload cannot be much longer than this.
_MISTRAL_FILE_BYTES = 150 * 10**9


class WeightSet(NamedTuple):
    """The tensors of one folder. `folder` is empty or ends in `/`, and begins each of their names."""

    folder: str
    names: list[str]
    stem: str
    undivided_bytes: float  # how much the library needs to have in one file


def weight_sets(checkpoint: Checkpoint, side_files: Mapping[str, bytes]) -> list[WeightSet]:
    if "lora_adapter_metadata" in checkpoint.annotations and not side_files.keys() & {ADAPTER, CONFIG}:
        return [WeightSet("", list(checkpoint.tensors), "pytorch_lora_weights", math.inf)]
    folders = sorted({path[: path.rfind("/") + 1] for path in side_files} | {""}, key=len, reverse=True)
    members = defaultdict(list)
    for name in checkpoint.tensors:
        members[next(folder for folder in folders if name.startswith(folder))].append(name)
    return [
        WeightSet(folder, own, *_naming(folder, {name[len(folder) :] for name in own}, side_files))
        for folder, own in members.items()
    ]


def _naming(folder: str, names: Collection[str], side_files: Mapping[str, bytes]) -> tuple[str, float]:
    data = side_files.get(folder + CONFIG)
    config = {} if data is None else parse_object(data, folder + CONFIG)
    adapts = data is None or all(name.startswith(("base_model.", "prompt_", "prefix_")) for name in names)
    if folder + ADAPTER in side_files and adapts:
        return "adapter_model", math.inf
    if folder + PARAMS in side_files and has_native_names(names):
        return "consolidated", _MISTRAL_FILE_BYTES
    if ("_class_name" in config or "_diffusers_version" in config) and "transformers_version" not in config:
        return "diffusion_pytorch_model", 0
    # Of the modules of sentence-transformers, only a transformer reads an index.
    return "model", math.inf if MODULES in side_files and "model_type" not in config else 0
