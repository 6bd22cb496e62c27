"""DeepSeek-V3. Attention goes through latents that all heads share, so their projections stay whole."""

from __future__ import annotations

import dask_weights as dw
from dask_weights_plugins.architectures import experts, llama

QUERY_HEADS = dw.Units(
    "attention heads", "num_attention_heads", lambda config: config.qk_nope_head_dim + config.qk_rope_head_dim
)
KEY_VALUE_HEADS = dw.Units(
    "attention heads", "num_attention_heads", lambda config: config.qk_nope_head_dim + config.v_head_dim
)
VALUE_HEADS = dw.Units("attention heads", "num_attention_heads", "v_head_dim")
EXPERT = dw.Units("expert features", "moe_intermediate_size")
SHARED = dw.Units(
    "shared expert features", lambda config: config.n_shared_experts * config.moe_intermediate_size
)

LAYER = {
    "self_attn.{q_a_proj,q_a_layernorm,kv_a_proj_with_mqa,kv_a_layernorm,rotary_emb}": dw.WHOLE,
    "self_attn.{q_proj,q_b_proj}": dw.column(QUERY_HEADS),
    "self_attn.kv_b_proj": dw.column(KEY_VALUE_HEADS),
    "self_attn.o_proj": dw.row(VALUE_HEADS),
    **llama.MLP,
    **llama.NORMS,
    **experts.routed("mlp", "n_routed_experts", EXPERT),
    **experts.gated_mlp("mlp.shared_experts", SHARED),
    # A layer that predicts a further token has an embedding and a head of its own.
    "{embed_tokens,shared_head.head}": dw.vocabulary(),
    "{enorm,hnorm,eh_proj,shared_head.norm}": dw.WHOLE,
}

DEEPSEEK_V3 = dw.Architecture(
    "deepseek_v3",
    stacks=[dw.Stack("layers", "num_hidden_layers", LAYER)],
    first=llama.FIRST,
    last=llama.LAST,
    prefixes=["model"],
    defaults={
        "num_hidden_layers": 61,
        "num_nextn_predict_layers": 1,
        "num_attention_heads": 128,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "intermediate_size": 18432,
        "moe_intermediate_size": 2048,
        "n_routed_experts": lambda config: config.get("num_local_experts", 256),
        "n_shared_experts": 1,
        "tie_word_embeddings": False,
    },
    description="DeepSeek-V3 and R1",
)


@dw.hookimpl
def weights_architectures() -> list[dw.Architecture]:
    return [DEEPSEEK_V3]
