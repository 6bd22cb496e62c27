"""Which stages hold what stands outside the layers, with one layer a stage."""

import pytest

from tests.support.planning import holders, layers_by_rank, planned

RELATIVE_BIAS = "block.0.layer.0.SelfAttention.relative_attention_bias.weight"

# T5 has 3 encoder and 2 decoder layers, BART and Whisper have 2 and 3, and the others have 3 in all.
PLACES = {
    "t5": {
        "shared.weight": [0, 3, 4],
        f"encoder.{RELATIVE_BIAS}": [0, 1, 2],
        "encoder.final_layer_norm.weight": [2],
        f"decoder.{RELATIVE_BIAS}": [3, 4],
        "decoder.block.0.layer.0.SelfAttention.q.weight": [3],
        "decoder.final_layer_norm.weight": [4],
    },
    "bart": {
        "model.shared.weight": [0, 2, 4],
        "model.encoder.embed_positions.weight": [0],
        "model.decoder.embed_positions.weight": [2],
        "model.decoder.layernorm_embedding.bias": [2],
        "final_logits_bias": [4],
    },
    "mbart": {"model.encoder.layer_norm.bias": [1], "model.decoder.layer_norm.bias": [4]},
    "whisper": {
        "model.encoder.conv1.weight": [0],
        "model.encoder.embed_positions.weight": [0],
        "model.encoder.layer_norm.weight": [1],
        "model.decoder.embed_tokens.weight": [2, 4],
        "model.decoder.embed_positions.weight": [2],
        "model.decoder.layer_norm.weight": [4],
    },
    "bert": {
        "bert.embeddings.word_embeddings.weight": [0, 2],
        "bert.embeddings.position_embeddings.weight": [0],
        "cls.predictions.bias": [2],
        "bert.pooler.dense.weight": [2],
    },
    "bert-untied": {"bert.embeddings.word_embeddings.weight": [0], "cls.predictions.decoder.weight": [2]},
    "opt-projected": {
        "model.decoder.embed_tokens.weight": [0, 2],
        "model.decoder.project_in.weight": [0],
        "model.decoder.layers.1.final_layer_norm.weight": [1],
        "model.decoder.project_out.weight": [2],
    },
    "bloom": {
        "transformer.word_embeddings_layernorm.bias": [0],
        "transformer.word_embeddings.weight": [0, 2],
    },
    "gpt_neox": {"gpt_neox.embed_in.weight": [0], "embed_out.weight": [2]},
    "vit": {"vit.embeddings.cls_token": [0], "vit.layernorm.weight": [2], "classifier.weight": [2]},
    "gemma3-vision": {
        "language_model.model.embed_tokens.weight": [0, 2],
        "multi_modal_projector.mm_input_projection_weight": [0],
        "language_model.model.norm.weight": [2],
    },
}


def one_layer_a_stage(tensors, config):
    layers = planned(tensors, config).total_layers
    return planned(tensors, config, pp=layers)


@pytest.mark.parametrize("sample", PLACES)
def test_a_tensor_is_on_the_stages_that_use_it_and_no_others(stored, sample):
    assignment = one_layer_a_stage(*stored(sample))
    assert {name: holders(assignment, name) for name in PLACES[sample]} == PLACES[sample]


def test_a_decoders_layers_are_numbered_after_its_encoders(stored):
    assignment = one_layer_a_stage(*stored("whisper"))
    assert layers_by_rank(assignment) == [[0], [1], [2], [3], [4]]
    assert assignment.layers["model.decoder.layers.0.fc1.weight"] == 2


def test_t5s_relative_bias_is_cut_by_heads_on_a_stage_without_block_0(stored):
    slices = planned(*stored("t5"), tp=2, pp=5).slices[5]
    assert "encoder.block.0.layer.0.SelfAttention.q.weight" not in slices
    assert [part.box for part in slices[f"encoder.{RELATIVE_BIAS}"].parts] == [((0, 32), (4, 8))]


@pytest.mark.parametrize("name", ["model.encoder.embed_tokens", "model.decoder.embed_tokens", "lm_head"])
def test_barts_one_table_serves_everywhere_under_any_of_its_names(stored, name):
    tensors, config = stored("bart")
    tensors[f"{name}.weight"] = tensors.pop("model.shared.weight")
    assert holders(one_layer_a_stage(tensors, config), f"{name}.weight") == [0, 2, 4]


def test_whispers_table_stored_as_the_head_reaches_the_decoders_first_stage(stored):
    tensors, config = stored("whisper")
    tensors["proj_out.weight"] = tensors.pop("model.decoder.embed_tokens.weight")
    assert {2, 4} <= set(holders(one_layer_a_stage(tensors, config), "proj_out.weight"))


@pytest.mark.parametrize(
    "sample",
    ["gemma", "gemma3-vision", "bloom", "falcon-grouped", "opt", "gpt_bigcode-multi-query", "roberta"],
)
def test_a_family_that_ties_by_default_needs_no_flag(stored, sample):
    tensors, config = stored(sample)
    for level in (config, config.get("text_config", {})):
        level.pop("tie_word_embeddings", None)
    (table,) = [name for name, tensor in tensors.items() if tensor.shape == (101, 48)]
    assert holders(planned(tensors, config, pp=2), table) == [0, 1]
