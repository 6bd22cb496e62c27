"""A type of each kind passes the proof. `python -m tests.support.family_sweep` proves all that are listed."""

import re

import pytest

import dask_weights as dw
from dask_weights import plugins
from tests.support import family_manual, family_sweep
from tests.support.planning import holders, planned, shaped

KINDS = """
    cohere deepseek_v32 deepseek_v4 gemma3n_text gemma4 glm4_moe granitemoehybrid jamba kimi_linear lfm2
    llama4_text minimax_m2 ministral3 nemotron_h qwen2_vl qwen3_5 qwen3_next qwen3_vl_moe zamba2
""".split()  # noqa: SIM905


@pytest.mark.parametrize("model_type", KINDS)
def test_ranks_sum_to_the_whole_model(proof_of, model_type):
    proof_of(model_type).check(tp=2, pp=2)


@pytest.mark.parametrize("model_type", ["gemma4", "granitemoehybrid", "llama4_text", "nemotron_h"])
def test_spread_experts_and_repeated_heads_sum_to_the_whole_model(proof_of, model_type):
    proof_of(model_type).check(tp=4, ep=2)


def test_the_sweep_counts_a_type_only_if_it_passes(capsys, monkeypatch):
    assert family_sweep.main(["phi"]) == 0
    assert re.search(r"^1 of the \d+ text-generating types", capsys.readouterr().out, re.MULTILINE)
    monkeypatch.setitem(plugins.catalog().architectures["phi"].stacks[0].rules, "mlp.fc1", dw.WHOLE)
    assert family_sweep.main(["phi"]) == 1
    assert re.search(r"FAILED: WrongResult.*\n0 of the", capsys.readouterr().out)


def test_the_manual_is_current_and_lists_most_types():
    assert family_manual.PAGE.read_text() == family_manual.page(), "Run python -m tests.support.family_manual"
    assert len(family_sweep.listed()) >= 180


def roles(tensors, config):
    return planned(tensors, config, tp=4, pp=2).slices


def test_kimi_k2_is_cut_as_the_deepseek_v3_that_it_is(stored):
    tensors, config = stored("deepseek_v3")
    assert roles(tensors, config | {"model_type": "kimi_k2"}) == roles(tensors, config)
    wrapped = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
    outer = {"model_type": "kimi_k25", "text_config": config | {"model_type": "kimi_k2"}}
    shapes = [[piece.shape for piece in slices] for slices in roles(wrapped, outer)]
    assert shapes == [[piece.shape for piece in slices] for slices in roles(tensors, config)]


def test_a_language_model_that_was_saved_alone_may_keep_its_wrappers_prefix(stored):
    tensors, config = stored("qwen3_5")
    alone = {name: tensor for name, tensor in tensors.items() if "visual" not in name}
    assert roles(alone, config["text_config"]) == roles(alone, config)


def test_qwen2_vls_published_config_is_flat_and_may_leave_out_its_towers_sizes(stored):
    tensors, config = stored("qwen2_vl")
    qkv = "visual.blocks.0.attn.qkv.weight"
    tensors = {name: tensor for name, tensor in tensors.items() if "visual" not in name}
    flat = config["text_config"] | {"model_type": "qwen2_vl", "vision_config": {"hidden_size": 64}}
    piece = planned(tensors | shaped({qkv: (3840, 1280)}), flat, tp=2).slices[1][qkv]
    assert [part.box[0] for part in piece.parts] == [(640, 1280), (1920, 2560), (3200, 3840)]


def test_gemma_4s_published_config_gives_its_global_layers_their_heads(stored):
    tensors, config = stored("gemma4")
    text = {key: value for key, value in config["text_config"].items() if key != "per_layer_config"}
    published = config | {"text_config": text | {"global_head_dim": 32, "num_global_key_value_heads": 1}}
    assert roles(tensors, published) == roles(tensors, config)
    for slices in planned(tensors, published, tp=2).slices:
        assert slices["model.language_model.layers.0.self_attn.k_proj.weight"].shape == (16, 64)
        assert not slices["model.language_model.layers.1.self_attn.k_proj.weight"].is_cut


def test_kimi_linears_published_config_gives_its_linear_layers_their_heads(stored):
    tensors, config = stored("kimi_linear")
    linear = [number + 1 for number, kind in enumerate(config["layer_types"]) if kind == "linear_attention"]
    published = {
        key: value for key, value in config.items() if not key.startswith(("linear_", "layer_types"))
    }
    published["linear_attn_config"] = {"kda_layers": linear, "head_dim": 8, "num_heads": 4}
    assert roles(tensors, published) == roles(tensors, config)


def test_a_layer_whose_own_settings_are_unusable_is_refused_a_cut_and_still_loads(stored):
    tensors, config = stored("gemma4")
    config["text_config"]["per_layer_config"] = {"1": {"head_dim": -1}}
    with pytest.raises(dw.PlanError, match=r"layers\.1\..*head_dim is -1"):
        planned(tensors, config, tp=2)
    assert len(planned(tensors, config, pp=2).slices) == 2


@pytest.mark.parametrize("features", [32, 64])  # Each makes one of the two stacks square.
def test_qwen3_vls_experts_are_cut_the_way_round_that_they_are_stored(stored, features):
    tensors, config = stored("qwen3_vl_moe")
    experts = "model.language_model.layers.0.mlp.experts."
    tensors = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for gate_up, down, halves in [
        ((4, 2 * features, 64), (4, 64, features), [(4, features, 64), (4, 64, features // 2)]),
        ((4, 64, 2 * features), (4, features, 64), [(4, 64, features), (4, features // 2, 64)]),
    ]:
        stacks = shaped({experts + "gate_up_proj": gate_up, experts + "down_proj": down})
        slices = planned(tensors | stacks, config, tp=2).slices[1]
        assert [slices[name].shape for name in stacks] == halves


@pytest.mark.parametrize(
    ("model_type", "name", "stages"),
    [
        ("gemma3n_text", "model.per_layer_model_projection.weight", [0]),
        ("gemma3n_text", "model.altup_unembed_projections.0.weight", [1]),
        ("gemma4", "model.language_model.per_layer_model_projection.weight", [0]),
        ("lfm2", "model.embedding_norm.weight", [1]),
        ("zamba2", "model.layers.1.shared_transformer.self_attn.q_proj.weight", [0, 1]),
    ],
)
def test_a_tensor_is_on_the_stage_that_computes_with_it(stored, model_type, name, stages):
    assert holders(planned(*stored(model_type), pp=2), name) == stages


def test_qwen3_5s_prediction_head_is_cut_and_has_the_embedding_on_its_stage(stored):
    tensors, config = stored("qwen3_5")
    embedding, layer = "model.language_model.embed_tokens.weight", "model.language_model.layers.3."
    assert "lm_head.weight" in tensors
    assert holders(planned(tensors, config, pp=2), embedding) == [0]

    twins = {name.replace(layer, "mtp.layers.0."): name for name in tensors if name.startswith(layer)}
    ends = {f"mtp.{name}.weight": (64,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    head = {name: tensors[twin] for name, twin in twins.items()} | shaped(ends | {"mtp.fc.weight": (64, 128)})
    assignment = planned(tensors | head, config, tp=2, pp=2)
    assert (assignment.total_layers, assignment.notes) == (4, ())
    assert holders(assignment, embedding) == [0, 1, 2, 3]
    assert all(holders(assignment, name) == [2, 3] for name in head)
    for name, twin in twins.items():
        assert assignment.slices[3][name].parts == assignment.slices[3][twin].parts


def test_the_scales_of_a_prediction_heads_stacked_experts_follow_them(stored):
    tensors, config = stored("qwen3_next")
    stack = "mtp.layers.0.mlp.experts.down_proj"
    tensors |= shaped({stack: (4, 64, 32)}, "float8_e4m3fn") | shaped(
        {stack + "_scale_inv": (4, 16, 8)}, "float32"
    )
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [4, 4]}
    slices = planned(tensors, config, tp=4, ep=2).slices[3]
    assert slices[stack + "_scale_inv"].parts[0].box == ((2, 4), (0, 16), (4, 8))


@pytest.mark.parametrize(
    ("own", "stages"), [({}, [0, 1]), ({"model.layers.3.embed_tokens.weight": (101, 64)}, [0])]
)
def test_an_extra_layer_needs_the_models_embedding_unless_it_stores_its_own(stored, own, stages):
    tensors, config = stored("glm4_moe")
    config |= {"num_hidden_layers": 3, "num_nextn_predict_layers": 1}
    assert holders(planned(tensors | shaped(own), config, pp=2), "model.embed_tokens.weight") == stages
