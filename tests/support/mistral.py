"""Mistral's native names for the tensors of a transformers Llama."""

import re

NATIVE = {
    r"^model\.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    r"self_attn\.(\w)_proj": r"attention.w\1",
    r"mlp\.gate_proj": "feed_forward.w1",
    r"mlp\.down_proj": "feed_forward.w2",
    r"mlp\.up_proj": "feed_forward.w3",
}


def native_name(name):
    for pattern, replacement in NATIVE.items():
        name = re.sub(pattern, replacement, name)
    return name
