import pytest

import dask_weights as dw
from tests.support.checkpoints import llama
from tests.support.planning import gpt2_shapes, holders, layers_by_rank, planned, shaped


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({}, "there is no config.json"),
        ({"hidden_size": 32}, "no model_type"),
        ({"model_type": "novel"}, "no plugin describes the family 'novel'"),
        ({"model_type": ["llama"]}, "no plugin describes"),
        ({"model_type": "gpt2"}, "not named as the 'gpt2' family names them"),
    ],
)
def test_an_unknown_family_loads_whole_or_by_pipeline_and_is_refused_a_cut(config, cause):
    tensors = dict(sorted(llama(layers=12)[0].items()))
    assert not any(piece.is_cut for piece in planned(tensors, config).slices[0])
    assignment = planned(tensors, config, pp=2)
    assert (assignment.family, assignment.total_layers) == (None, 12)
    assert layers_by_rank(assignment) == [list(range(6)), list(range(6, 12))]
    ends = ["model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"]
    assert [holders(assignment, name) for name in ends] == [[0], [1], [1]]
    with pytest.raises(dw.PlanError, match=f"{cause}.*tp_plan"):
        planned(tensors, config, tp=2)


def test_an_embedding_with_no_head_is_taken_to_be_tied_unless_the_config_denies_it():
    tensors = gpt2_shapes()[0]
    assert holders(planned(tensors, {}, pp=2), "wte.weight") == [0, 1]
    assert holders(planned(tensors, {}, pp=2), "wpe.weight") == [0]
    assert holders(planned(tensors, {"tie_word_embeddings": False}, pp=2), "wte.weight") == [0]


def test_an_encoder_runs_before_its_decoder_and_each_keeps_its_own_ends():
    names = [
        f"{side}.{part}.weight"
        for side in ("decoder", "encoder")
        for part in ("block.0", "block.1", "final_norm", "embed_positions")
    ]
    assignment = planned(shaped(dict.fromkeys(names, (4, 4))), {}, pp=4)
    assert [holders(assignment, name) for name in names] == [[2], [3], [3], [2], [0], [1], [1], [0]]


def test_towers_and_small_numbered_heads_are_not_layers():
    tensors = llama()[0] | shaped({"visual.blocks.7.weight": (999, 99), "classifier.0.weight": (2, 32)})
    assignment = planned(tensors, {}, pp=2)
    assert assignment.total_layers == 4
    assert [holders(assignment, name) for name in ("visual.blocks.7.weight", "classifier.0.weight")] == [
        [0],
        [1],
    ]


def test_a_resnets_stages_follow_one_another():
    names = [
        "conv1.weight",
        "bn1.weight",
        "layer1.0.w",
        "layer1.1.w",
        "layer2.0.w",
        "layer10.0.w",
        "fc.weight",
    ]
    assignment = planned(shaped(dict.fromkeys(sorted(names), (4,))), {}, pp=4)
    assert [holders(assignment, name) for name in names] == [[0], [0], [0], [1], [2], [3], [3]]


@pytest.mark.parametrize(
    "names", [["0.weight", "2.weight"], ["h.7", "h.999999", "h." + "9" * 5000, "h.²", "", ".", "*"]]
)
def test_sparse_numbers_and_odd_names_are_no_trouble(names):
    assignment = planned(shaped(dict.fromkeys(names, (4,))), {}, pp=2)
    assert [holders(assignment, name) for name in names[:2]] == [[0], [1]]


def test_a_model_of_sound_has_its_features_first_and_its_heads_last():
    first = ["feature_extractor.conv_layers.0.w", "feature_projection.w", "encoder.layers.0.w"]
    last = ["encoder.layers.1.w", "lm_head.weight", "vocab_projector.bias", "bbox_predictor.layers.0.w"]
    assignment = planned(shaped(dict.fromkeys(first + last, (4, 4))), {}, pp=2)
    assert [[piece.name for piece in slices] for slices in assignment.slices] == [first, last]
