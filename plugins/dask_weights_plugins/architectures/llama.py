"""Llama, and the families that store the same tensors: Mistral, Qwen2 and Qwen3."""

from __future__ import annotations

from typing import Any

import dask_weights as dw

HEADS = dw.Units("attention heads", "num_attention_heads", "head_dim")
KV_HEADS = dw.Units("KV heads", "num_key_value_heads", "head_dim", repeat=True)
INTERMEDIATE = dw.Units("intermediate features", "intermediate_size")

ATTENTION = {
    "self_attn.q_proj": dw.column(HEADS),
    "self_attn.{k,v}_proj": dw.column(KV_HEADS),
    "self_attn.o_proj": dw.row(HEADS),
    "self_attn.{q_norm,k_norm,rotary_emb}": dw.WHOLE,
}
MLP = {
    "mlp.{gate,up}_proj": dw.column(INTERMEDIATE),
    "mlp.down_proj": dw.row(INTERMEDIATE),
}
NORMS = {"{input,post_attention}_layernorm": dw.WHOLE}
FIRST = {"embed_tokens": dw.EMBEDDING, "{vision_tower,multi_modal_projector}": dw.WHOLE}
LAST = {"lm_head": dw.HEAD, "{norm,score,qa_outputs}": dw.WHOLE}

DEFAULTS = {
    "num_key_value_heads": lambda config: config.num_attention_heads,
    "head_dim": lambda config: config.hidden_size // config.num_attention_heads,
    "tie_word_embeddings": False,
}
# A text_config leaves out whatever equals these, the sizes of transformers' default model.
_SIZES = {"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 32}


def _family(name: str, description: str, **defaults: Any) -> dw.Architecture:
    return dw.Architecture(
        name,
        stacks=[dw.Stack("layers", "num_hidden_layers", ATTENTION | MLP | NORMS)],
        first=FIRST,
        last=LAST,
        every={"rotary_emb": dw.WHOLE},
        prefixes=["model", "transformer"],
        defaults=DEFAULTS | _SIZES | defaults,
        description=description,
    )


@dw.hookimpl
def weights_architectures() -> list[dw.Architecture]:
    return [
        _family("llama", "Llama 1 to 3, SmolLM, TinyLlama", intermediate_size=11008),
        _family("mistral", "Mistral", intermediate_size=14336, num_key_value_heads=8),
        _family("qwen2", "Qwen2 and Qwen2.5", intermediate_size=22016),
        _family("qwen3", "Qwen3", intermediate_size=22016, head_dim=128),
    ]
