"""Mistral's native layout, whose config is params.json."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from typing import Any

from dask_weights.checkpoint.folder import Folder
from dask_weights.checkpoint.index import Checkpoint
from dask_weights.checkpoint.side_files import PARAMS, read_document

MODEL_TYPE = "mistral_native"

# Those of the language models, of Voxtral and of Codestral Mamba.
_EMBEDDINGS = (
    "tok_embeddings.weight",
    "mm_whisper_embeddings.tok_embeddings.weight",
    "model.backbone.embedding.weight",
)
_SPELLINGS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "n_layers": "num_hidden_layers",
    "tied_embeddings": "tie_word_embeddings",
}


def has_native_names(names: Container[str]) -> bool:
    """Many of Mistral's folders hold transformers' files too, and params.json describes only its own."""
    return any(name in names for name in _EMBEDDINGS)


def with_native_config(checkpoint: Checkpoint, folder: Folder) -> Checkpoint:
    if not has_native_names(checkpoint.tensors) or not folder.existing([PARAMS]):
        return checkpoint
    return replace(
        checkpoint,
        config=_config(read_document(folder, PARAMS)),
        side_files=sorted({*checkpoint.side_files, PARAMS}),
    )


def _config(params: dict[str, Any]) -> dict[str, Any]:
    """With transformers' names for the sizes too, which are the ones that families read."""
    given = {"n_kv_heads": params.get("n_heads"), "tied_embeddings": False}
    given |= {key: value for key, value in params.items() if value is not None}
    sizes = {usual: given[own] for own, usual in _SPELLINGS.items() if given.get(own) is not None}
    match params.get("moe"):
        case {"num_experts": experts}:
            sizes["num_local_experts"] = experts
    return {**params, **sizes, "model_type": MODEL_TYPE}
