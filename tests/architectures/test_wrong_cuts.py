"""The proof by computation fails for each usual mistake, though every one of them fits the shapes."""

import pytest

import dask_weights as dw
from dask_weights_plugins.architectures.dense import (
    bloom,
    falcon,
    gpt2,
    gpt_bigcode,
    gpt_neox,
    olmo2,
    opt,
    phi3,
)
from dask_weights_plugins.architectures.encoders import t5, whisper
from dask_weights_plugins.architectures.mixtures import deepseek_v3, gpt_oss, mixtral
from tests.support.family_manual import built_in
from tests.support.family_proof import Rank, WrongResult

QKV = "self_attention.query_key_value"
GATE_UP = "{block_sparse_moe,mlp}.experts.gate_up_proj"


def features(count):
    return dw.Units("features", count)


# sample, table, pattern, wrong rule
MISTAKES = {
    "fused blocks cut as one": ("phi3", phi3.LAYER, "self_attn.qkv_proj", dw.column(features(72))),
    "gate and up cut as one": ("phi3", phi3.LAYER, "mlp.gate_up_proj", dw.column(features(80))),
    "GPT-2 cut head by head": ("gpt2", gpt2.LAYER, "attn.c_attn", dw.column(features(144), transposed=True)),
    "Bloom cut in blocks": ("bloom", bloom.LAYER, QKV, dw.column(*[bloom.HEADS] * 3)),
    "NeoX cut in blocks": (
        "gpt_neox",
        gpt_neox.LAYER,
        "attention.query_key_value",
        dw.column(*[gpt_neox.HEADS] * 3),
    ),
    "Falcon's groups cut in blocks": (
        "falcon-grouped",
        falcon.LAYER,
        QKV,
        dw.column(falcon.HEADS, features(12), features(12)),
    ),
    "BigCode cut like GPT-2": (
        "gpt_bigcode-head-by-head",
        gpt_bigcode.LAYER,
        "attn.c_attn",
        dw.column(*[gpt2.HEADS] * 3),
    ),
    "a square weight cut on its other side": (
        "gpt_bigcode-multi-query",
        gpt_bigcode.LAYER,
        "attn.c_proj.weight",
        dw.row(gpt2.HEADS, transposed=True),
    ),
    "a bias added on every rank": ("opt", opt.LAYER, "fc2.bias", dw.WHOLE),
    "a norm across heads taken for local": ("olmo2", olmo2.LAYER, "self_attn.q_norm", dw.WHOLE),
    "a number for each head left whole": ("gpt_oss", gpt_oss.LAYER, "self_attn.sinks", dw.WHOLE),
    "an MLP left whole": ("t5", t5.BLOCK, "layer.1.DenseReluDense.wi.weight", dw.WHOLE),
    "a vocabulary left whole": ("whisper", whisper.DECODER.first, "decoder.embed_tokens.weight", dw.WHOLE),
    "latent keys and values cut in blocks": (
        "deepseek_v3",
        deepseek_v3.LAYER,
        "self_attn.kv_b_proj",
        dw.column(features(48), features(56)),
    ),
    "stacked gate and up cut as one": (
        "mixtral-stacked",
        mixtral.LAYER,
        GATE_UP,
        dw.stacked(12, dw.along(1, features(48))),
    ),
    "alternating gate and up cut in blocks": (
        "gpt_oss",
        gpt_oss.LAYER,
        "mlp.experts.gate_up_proj",
        dw.stacked(12, dw.along(2, features(24), features(24))),
    ),
    "an expert's bias added on every rank": (
        "gpt_oss",
        gpt_oss.LAYER,
        "mlp.experts.down_proj_bias",
        dw.stacked(12, dw.WHOLE),
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_wrong_rule_fails_the_proof(proof_of, monkeypatch, mistake):
    sample, table, pattern, rule = MISTAKES[mistake]
    monkeypatch.setitem(table, pattern, rule)
    with pytest.raises(WrongResult):
        proof_of(sample).check(tp=2)


# (model type, end or None for the layer, pattern, wrong rule), what the proof says
COMPONENT_MISTAKES = {
    "key heads cut in blocks": (
        ("qwen3_next", None, "linear_attn.in_proj_ba", dw.column(features(8), features(8))),
        "out_proj is off",
    ),
    "a query and its gate cut in blocks": (
        ("qwen3_next", None, "self_attn.q_proj", dw.column(features(64), features(64))),
        "o_proj is off",
    ),
    "a convolution left whole": (("lfm2", None, "conv.conv.weight", dw.WHOLE), "does not use"),
    "a gated norm taken for local": (
        ("bamba", None, "mamba.norm", dw.along(0, features(128))),
        "out_proj is off",
    ),
    "a projection of all channels left whole": (("jamba", None, "mamba.x_proj.weight", dw.WHOLE), "is off"),
    "a final norm taken for the first": (("lfm2", "first", "embedding_norm.weight", dw.WHOLE), "on no stage"),
    "an input to all layers taken for an output": (
        ("gemma3n_text", "last", "per_layer_model_projection.weight", dw.WHOLE),
        "on no stage",
    ),
    "a tower taken for an output": (("qwen3_5", "last", "visual.merger", dw.WHOLE), "on no stage"),
}


@pytest.mark.parametrize("mistake", COMPONENT_MISTAKES)
def test_a_wrong_rule_or_stage_in_a_built_table_fails_the_proof(proof_of, monkeypatch, mistake):
    (model_type, end, pattern, rule), fault = COMPONENT_MISTAKES[mistake]
    (family,) = [family for family in built_in() if model_type in family.model_types]
    monkeypatch.setitem(getattr(family, end) if end else family.stacks[0].rules, pattern, rule)
    with pytest.raises(WrongResult, match=fault):
        proof_of(model_type).check(**{"pp" if end else "tp": 2})


def ranks_of(proof, count, **layout):
    shards = [dw.load_rank(proof.folder, rank=rank, device="cpu", **layout) for rank in range(count)]
    return [Rank.of(shard) for shard in shards], shards[0].layout


def test_repeating_kv_heads_in_turn_fails_the_proof(proof_of):
    proof = proof_of("mistral")
    ranks, layout = ranks_of(proof, 4, tp=4)
    one, two = ranks[1].arrays, ranks[2].arrays
    for name in [name for name in one if "k_proj" in name or "v_proj" in name]:
        one[name], two[name] = two[name], one[name]  # heads 0, 1, 0, 1
    with pytest.raises(WrongResult, match="o_proj is off"):
        proof.check_ranks(ranks, layout)


@pytest.mark.parametrize("sample", ["qwen3_moe", "qwen3_moe-stacked"])
def test_the_same_experts_on_two_ranks_fail_the_proof(proof_of, sample):
    proof = proof_of(sample)
    ranks, layout = ranks_of(proof, 2, ep=2)
    with pytest.raises(WrongResult, match="experts"):
        proof.check_ranks([ranks[0], ranks[0]], layout)


def test_a_tied_embedding_missing_from_the_last_stage_fails_the_proof(proof_of):
    proof = proof_of("gemma2")
    ranks, layout = ranks_of(proof, 2, pp=2)
    del ranks[1].arrays["model.embed_tokens.weight"]
    with pytest.raises(WrongResult, match=r"embed_tokens\.weight is on no stage"):
        proof.check_ranks(ranks, layout)
