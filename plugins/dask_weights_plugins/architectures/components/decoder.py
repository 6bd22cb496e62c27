"""What stands around a decoder's attention and MLP, and the function that makes a family of the lot."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dask_weights as dw

Table = Mapping[str, dw.Rule | Callable[[dw.Settings], dw.Rule]]


def within(module: str, table: Table) -> dict[str, Any]:
    """A module's table, under the module's name."""
    return {f"{module}.{pattern}": rule for pattern, rule in table.items()}


def whole(*patterns: str) -> dict[str, dw.Rule]:
    return dict.fromkeys(patterns, dw.WHOLE)


# A layer's norms of the residual stream, which every rank has whole.
NORMS = whole(
    "{input,post_attention,post_self_attn,attention}_layernorm",
    "{pre_,post_,}{feedforward,mlp,ff}_layernorm",
)
# What turns images and sound into embeddings, before the first layer.
TOWERS = whole(
    "{vision,image,video,audio}_tower",
    "{visual,vit,vision_model,vision_encoder,vision_embedder,vision_embed_tokens,embed_vision,embed_audio}",
    "high_res_vision_{model,neck,proj,alpha}",
    "{multi_modal_projector,mm_projector,connector,aligner,merger,mlp_AR,patch_merge_mlp}",
    "{vision_projection,vision_projector,visual_tokenizer,visual_embeddings_table,vte,image_newline}",
    "{query_tokens,qformer,language_projection}",
)
FIRST = {"embed_tokens": dw.EMBEDDING, **TOWERS}
LAST = {"lm_head": dw.HEAD, **whole("{norm,score,qa_outputs}")}
# An extra layer that predicts a further token. It may have an embedding and a head of its own.
NEXT_TOKEN = {
    "embed_tokens": dw.EMBEDDING,
    "shared_head.head": dw.vocabulary(),
    **whole("{enorm,hnorm,eh_proj,shared_head.norm,final_layernorm}"),
}
DEFAULTS = {
    "num_key_value_heads": lambda config: config.num_attention_heads,
    "head_dim": lambda config: config.hidden_size // config.num_attention_heads,
}


def decoder(
    names: str,
    description: str,
    *tables: Table,
    path: str = "layers",
    prefixes: Sequence[str] = ("model", "transformer"),
    first: Table | None = None,
    last: Table | None = None,
    every: Table | None = None,
    mtp: str | None = None,
    per_layer: Callable[[dw.Settings, int], Mapping[str, Any]] | None = None,
    **defaults: Any,
) -> dw.Architecture:
    """A family of one stack, whose layer is the `tables` together. A later table wins.

    `names` are its model types, the first of which names it. `first` and `last` add to the usual ends.
    `mtp` is the path of the layers of a prediction head. A default that is text names another key.
    """
    layer = {pattern: rule for table in (NORMS, NEXT_TOKEN, *tables) for pattern, rule in table.items()}
    defaults = {
        key: _other_key(value) if isinstance(value, str) else value for key, value in defaults.items()
    }
    predictor = within(f"{mtp}.*", layer) | _PREDICTOR_ENDS if mtp else {}
    return dw.Architecture(
        names.split()[0],
        stacks=[dw.Stack(path, "num_hidden_layers", layer)],
        first={**FIRST, **(first or {})},
        last={**LAST, **(last or {})},
        every=every or {},
        predictor=predictor,
        prefixes=prefixes,
        # If the config is silent and no head is stored, the embedding may well be the head.
        defaults={**DEFAULTS, "tie_word_embeddings": True, **defaults},
        model_types=names.split(),
        description=description,
        per_layer=per_layer,
        replaceable=True,
    )


_PREDICTOR_ENDS = whole(
    "mtp.{fc,norm,pre_fc_norm_embedding,pre_fc_norm_hidden}", "mtp_{emb_norm,hidden_norm,linear_proj}"
)


def _other_key(key: str) -> Callable[[dw.Settings], Any]:
    return lambda config: config.get(key)
