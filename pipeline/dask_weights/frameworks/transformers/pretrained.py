"""A ready transformers model from any source."""

from __future__ import annotations

import os
import re
from contextlib import closing, nullcontext
from dataclasses import fields
from typing import Any

from dask_weights.api.open import OpenCheckpoint, open
from dask_weights.config import WeightLoadingConfig
from dask_weights.errors import CheckpointError, ConfigError

OLDEST, TOO_NEW = (5, 20), (6, 0)  # as in the `transformers` extra

_READING = {field.name for field in fields(WeightLoadingConfig)} - {"source", "dtype", "device"}
_IN_THE_SOURCE = "Say it in the source, as in hf://name@revision/folder/file.safetensors"
# transformers would pass over these without a word, as it is not the one that finds the files.
_REFUSED = {
    "revision": _IN_THE_SOURCE,
    "subfolder": _IN_THE_SOURCE,
    "variant": _IN_THE_SOURCE,
    "token": "Pass storage_options={'token': ...}",
    "local_files_only": "Set HF_HUB_OFFLINE=1",
    "proxies": "Set HTTPS_PROXY",
    "device": "Pass device_map",
    "gguf_file": "Use transformers' own from_pretrained",
    "state_dict": "Use transformers' own from_pretrained",
}


def from_pretrained(
    source: str | os.PathLike[str] | OpenCheckpoint,
    *,
    model_class: Any = None,
    strict: bool = True,
    **kwargs: Any,
) -> Any:
    """What `model_class.from_pretrained` gives; by default the class is the one that the config names.

    Our reading options are for the source, and other keywords go to transformers. Unless `strict` is false,
    a parameter that the checkpoint lacks is an error.
    """
    _require_transformers()
    for name in kwargs.keys() & _REFUSED.keys():
        if kwargs[name]:
            raise ConfigError(f"dw.from_pretrained does not take {name}. {_REFUSED[name]}.")
    if not isinstance(strict, bool):
        raise ConfigError(f"strict must be true or false (a bool), not {strict!r}.")
    reading = {name: value for name, value in kwargs.items() if name in _READING}
    others = {name: value for name, value in kwargs.items() if name not in _READING and name not in _REFUSED}
    if isinstance(source, OpenCheckpoint) and reading:
        raise ConfigError(f"The checkpoint is open already, so {min(reading)} is an option for dw.open.")

    with nullcontext(source) if isinstance(source, OpenCheckpoint) else open(source, **reading) as checkpoint:
        model, report = _load(checkpoint, model_class, others | {"output_loading_info": True})
    if strict and (missing := sorted(report["missing_keys"])):
        more = f" and {len(missing) - 4} more" if len(missing) > 4 else ""
        raise CheckpointError(
            f"{checkpoint.source} has nothing for {', '.join(missing[:4])}{more} of {type(model).__name__}. "
            "Check the source and model_class, or pass strict=False to leave those as newly initialised."
        )
    return (model, report) if kwargs.get("output_loading_info") else model


def _load(checkpoint: OpenCheckpoint, model_class: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    from dask_weights.frameworks.transformers import model_choice, transformers_private
    from dask_weights.frameworks.transformers.selections import Selection, SelectionReader

    if isinstance(dtype := kwargs.get("dtype"), str) and dtype != "auto":  # our spellings too, such as bf16
        kwargs = kwargs | {"dtype": WeightLoadingConfig(checkpoint.source, dtype=dtype).dtype}
    folder = checkpoint.side_files()
    model_class, kwargs = model_choice.class_and_keywords(checkpoint.source, folder, model_class, kwargs)
    # In the order of names, as transformers sees a file's. A name with a folder is another module's.
    tensors = {name: Selection.of(checkpoint[name]) for name in sorted(checkpoint) if "/" not in name}
    with closing(SelectionReader(checkpoint)) as reader, transformers_private.reading_through(reader):
        model, report = model_class.from_pretrained(None, state_dict=tensors, **kwargs)
    if model.can_generate() and kwargs.get("generation_config") is None and (folder / "config.json").exists():
        model.generation_config = transformers_private.generation_config_in_model_config(folder)
    # A pipeline looks there for the tokenizer.
    model.name_or_path = model.config.name_or_path = str(folder)
    return model, report


def _require_transformers() -> None:
    needs = "dw.from_pretrained needs PyTorch and transformers {}.{} or a later {}.x".format(
        *OLDEST, OLDEST[0]
    )
    fix = "pip install 'dask-weights[transformers]'"
    try:
        import torch  # noqa: F401
        import transformers
    except ImportError as error:
        raise ConfigError(f"{needs}: {fix}.") from error
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", transformers.__version__)[:2])) < TOO_NEW:
        raise ConfigError(f"{needs}, and this is {transformers.__version__}. Run {fix}.")
