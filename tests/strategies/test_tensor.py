import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dask_weights as dw
from tests.support.checkpoints import llama
from tests.support.planning import gpt2_shapes, planned, shaped, shards

ATTENTION = "model.layers.1.self_attn."


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_kv_heads_repeat_with_their_biases_when_tp_exceeds_them(family):
    tensors, config = llama()
    tensors |= {f"{ATTENTION}{x}_proj.bias": np.arange(16.0) + ord(x) for x in "kv"}
    tensors[ATTENTION + "q_norm.weight"] = np.arange(8.0)
    for rank, shard in enumerate(shards(tensors, config | {"model_type": family}, tp=4)):
        head = [0, 0, 1, 1][rank]
        for name in ("k_proj.weight", "v_proj.weight", "k_proj.bias", "v_proj.bias"):
            assert_array_equal(shard[ATTENTION + name], tensors[ATTENTION + name][8 * head : 8 * head + 8])
        own = slice(8 * rank, 8 * rank + 8)
        assert_array_equal(shard[ATTENTION + "q_proj.weight"], tensors[ATTENTION + "q_proj.weight"][own])
        assert_array_equal(shard[ATTENTION + "o_proj.weight"], tensors[ATTENTION + "o_proj.weight"][:, own])
        assert_array_equal(shard[ATTENTION + "q_norm.weight"], np.arange(8.0))


@pytest.mark.parametrize("order", [list, sorted])
@pytest.mark.parametrize(
    ("sizes", "tp", "tensor", "cause", "valid"),
    [
        ({"heads": 6}, 4, "self_attn.q_proj", "6 attention heads", "1, 2"),
        (
            {"heads": 12, "kv_heads": 4, "intermediate": 96},
            6,
            "self_attn.k_proj",
            "4 KV heads",
            "1, 2, 4, 12",
        ),
        ({"intermediate": 50}, 4, "mlp.gate_proj", "50 intermediate features", "1, 2"),
        ({}, 8, "self_attn.q_proj", "4 attention heads", "1, 2, 4"),
    ],
)
def test_sizes_that_do_not_divide_are_refused_with_those_that_do(order, sizes, tp, tensor, cause, valid):
    tensors, config = llama(**sizes)
    with pytest.raises(dw.PlanError) as refusal:
        planned({name: tensors[name] for name in order(tensors)}, config, tp=tp)
    assert str(refusal.value) == (
        f"Cannot cut model.layers.0.{tensor}.weight {tp} ways: it has {cause}.\n"
        f"Valid tp for this model: {valid}."
    )


@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_gpt2_is_cut_block_by_block_in_its_own_orientation(prefix):
    slices = planned(*gpt2_shapes(prefix=prefix), tp=2).slices[1]

    def boxes(name):
        return [part.box for part in slices[f"{prefix}h.0.{name}"].parts]

    assert boxes("attn.c_attn.weight") == [((0, 32), span) for span in [(16, 32), (48, 64), (80, 96)]]
    assert boxes("attn.c_attn.bias") == [((16, 32),), ((48, 64),), ((80, 96),)]
    assert boxes("attn.c_proj.weight") == [((16, 32), (0, 32))]
    assert boxes("mlp.c_fc.weight") == [((0, 32), (64, 128))]
    assert boxes("attn.bias") == [((0, 1), (0, 1), (0, 8), (0, 8))]
    marked = [piece for piece in slices if piece.add_after_reduce]
    assert {p.name for p in marked} == {
        f"{prefix}h.{n}.{m}.c_proj.bias" for n in range(4) for m in ("attn", "mlp")
    }
    assert not any(piece.is_cut for piece in marked)


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "lm_head.weight"])
def test_an_odd_vocabulary_ends_short_unless_padding_is_asked_for(name):
    tensors, config = llama(vocab=101)
    first, second = shards(tensors, config, tp=2)
    assert_array_equal(first[name], tensors[name][:51])
    assert_array_equal(second[name], tensors[name][51:])
    first, second = shards(tensors, config, tp=2, strategy_options={"pad_vocab_to": 64})
    assert_array_equal(first[name], tensors[name][:64])
    assert_array_equal(second[name], np.concatenate([tensors[name][64:], np.zeros((27, 32))]))


def test_padding_is_refused_where_no_vocabulary_is_known():
    with pytest.raises(dw.PlanError, match=r"Cannot pad the vocabulary: there is no config\.json"):
        planned(llama()[0], {}, strategy="tensor", strategy_options={"pad_vocab_to": 64})


@pytest.mark.parametrize(
    "name",
    [
        "mlp.gate_proj_extra.weight",
        "xmlp.up_proj.weight",
        "self_attn.q_proj.lora_A.weight",
        "self_attn.q_proj.scale",
    ],
)
def test_a_tensor_in_a_layer_that_no_rule_names_is_never_guessed_at(name):
    tensors, config = llama()
    tensors |= shaped({f"model.layers.2.{name}": (64, 32)})
    with pytest.raises(dw.PlanError, match=f"Cannot cut model.layers.2.{name} 2 ways"):
        planned(tensors, config, tp=2)
    assert f"model.layers.2.{name}" in planned(tensors, config, pp=2).slices[1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_key_value_heads": 4}, r"16 features, but the config gives 32 \(4 KV heads of 8\)"),
        ({"intermediate_size": 32}, "64 features, but the config gives 32"),
        ({"num_attention_heads": "4"}, "num_attention_heads is '4', not a positive whole number"),
        ({"num_attention_heads": 0, "head_dim": None}, "num_attention_heads is 0"),
        ({"head_dim": None, "hidden_size": [32]}, "no usable head_dim"),
        ({"head_dim": float("nan")}, "head_dim is nan"),
    ],
)
def test_a_config_that_does_not_fit_the_shapes_refuses_the_cut_but_not_the_load(change, cause):
    tensors, config = llama()
    with pytest.raises(dw.PlanError, match=cause):
        planned(tensors, config | change, tp=2)
    assert len(planned(tensors, config | change).slices[0]) == len(tensors)


@pytest.mark.parametrize("wrapper", ["language_model.model.", "model.language_model."])
def test_a_language_model_inside_a_larger_one_is_cut_and_its_tower_is_not(wrapper):
    tensors, config = llama(tied=True)
    tensors = {wrapper + name.removeprefix("model."): array for name, array in tensors.items()}
    tower = "vision_tower.encoder.layers.9.self_attn.q_proj.weight"
    assignment = planned(
        tensors | shaped({tower: (32, 32)}), {"model_type": "llava", "text_config": config}, tp=2, pp=2
    )
    assert (assignment.family, assignment.total_layers, assignment.layers[tower]) == ("llama", 4, None)
    assert [tower in slices for slices in assignment.slices] == [True, True, False, False]
    assert assignment.slices[1][tower].shape == (32, 32)
    assert assignment.slices[3][wrapper + "layers.3.self_attn.q_proj.weight"].shape == (16, 32)


def test_a_stray_tensor_outside_the_layers_stays_whole_and_is_noted():
    tensors, config = llama()
    assignment = planned(tensors | shaped({"v_head.weight": (2, 32)}), config, tp=2)
    assert assignment.slices[1]["v_head.weight"].shape == (2, 32)
    assert "v_head.weight" in assignment.notes[0]
