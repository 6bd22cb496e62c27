"""Each family knows its tensors under any task head, prefix, old spelling or omitted setting."""

import json
import re
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import dask_weights as dw
from dask_weights import plugins
from dask_weights.testing import check_architecture, checkpoint_of
from tests.support.family_models import SAMPLES
from tests.support.planning import holders, planned, shaped, shards


def config_class(sample):
    return getattr(transformers, sample.model_class).config_class


# The first sample of each model_type.
BY_TYPE = {config_class(sample).model_type: name for name, sample in reversed(SAMPLES.items())}


def shapes_of(model):
    return shaped({name: tuple(tensor.shape) for name, tensor in model.state_dict().items()})


# Those left out share their table and their heads' names with one that is in.
@pytest.mark.parametrize("model_type", sorted(BY_TYPE.keys() - {"xlm-roberta", "camembert", "mbart", "mt5"}))
def test_the_bare_model_and_every_task_head_are_known(tmp_path, model_type):
    sample = SAMPLES[BY_TYPE[model_type]]
    module = sys.modules[getattr(transformers, sample.model_class).__module__]
    names = [
        name
        for name in module.__all__
        if re.fullmatch(r"(?!.*Pre[Tt]rained)\w+(For\w+|Model)", name)
        and getattr(module, name).config_class is config_class(sample)
    ]
    assert len(names) >= 2
    for name in names:
        sample.but(name).save(tmp_path / name)
        tensors = load_file(tmp_path / name / "model.safetensors")
        config = json.loads((tmp_path / name / "config.json").read_text())
        assert {2, 4} <= set(check_architecture(sample.family, tensors, config)), name

        assignment = planned(tensors, config, pp=2)
        for tensor in tensors:
            if re.match(r"(\w+\.)?(score|classifi\w+|qa_outputs|pooler|cls|\w+_head|proj_out)\.", tensor):
                assert holders(assignment, tensor) == [1], (name, tensor)


@pytest.mark.parametrize("model_type", BY_TYPE)
def test_an_empty_config_means_transformers_default_model(model_type):
    sample = SAMPLES[BY_TYPE[model_type]]
    with torch.device("meta"):
        model = getattr(transformers, sample.model_class)(config_class(sample)())
    tensors, full = shapes_of(model), model.config.to_dict()
    if full.get("tie_word_embeddings"):
        tensors = {
            name: tensor for name, tensor in tensors.items() if name not in model.all_tied_weights_keys
        }
    empty = {"model_type": model_type} | ({"text_config": {}} if "text_config" in full else {})

    check_architecture(sample.family, tensors, empty)
    describe = plugins.catalog().describe
    assert describe(checkpoint_of(tensors, empty)) == describe(checkpoint_of(tensors, full))


@pytest.mark.parametrize(
    ("sample", "renamed"),
    [
        (
            "bloom",
            {"hidden_size": "n_embed", "n_head": "num_attention_heads", "n_layer": "num_hidden_layers"},
        ),
        ("falcon-multi-query", {"hidden_size": "n_embed"}),
        ("gpt_bigcode-multi-query", {"n_embd": "hidden_size", "n_head": "num_attention_heads"}),
        ("qwen3_moe", {"num_local_experts": "num_experts"}),
        ("mixtral", {"num_local_experts": "num_experts"}),
        ("gpt_oss", {"num_local_experts": "num_experts"}),
        ("deepseek_v3", {"n_routed_experts": "num_local_experts"}),
    ],
)
def test_a_setting_may_have_its_other_name(stored, sample, renamed):
    tensors, config = stored(sample)
    assert renamed.keys() <= config.keys()
    other = {renamed.get(key, key): value for key, value in config.items()}
    describe = plugins.catalog().describe
    assert describe(checkpoint_of(tensors, other)) == describe(checkpoint_of(tensors, config))


@pytest.mark.parametrize(
    ("sample", "buffer", "shape"),
    [
        ("gpt_neox", "gpt_neox.layers.1.attention.bias", (1, 1, 8, 8)),
        ("gpt_neox", "gpt_neox.layers.1.attention.masked_bias", ()),
        ("gpt_neox", "gpt_neox.layers.1.attention.rotary_emb.inv_freq", (4,)),
        ("falcon-grouped", "transformer.h.1.self_attention.rotary_emb.inv_freq", (4,)),
        ("phi3", "model.layers.1.self_attn.rotary_emb.inv_freq", (4,)),
        ("mixtral", "model.layers.1.self_attn.rotary_emb.inv_freq", (4,)),
        ("deepseek_v3", "model.layers.1.self_attn.rotary_emb.inv_freq", (4,)),
        ("gpt_bigcode-multi-query", "transformer.bias", (8, 8)),
        ("opt", "model.decoder.version", (1,)),
        ("bart", "model.encoder.version", (1,)),
        ("roberta", "roberta.embeddings.position_ids", (1, 8)),
        ("bert", "bert.encoder.layer.1.attention.self.distance_embedding.weight", (16, 6)),
        ("bert", "bert.encoder.layer.1.attention.output.LayerNorm.gamma", (48,)),
        ("bert", "bert.encoder.layer.1.output.LayerNorm.beta", (48,)),
    ],
)
def test_what_older_checkpoints_store_stays_whole(stored, sample, buffer, shape):
    tensors, config = stored(sample)
    tensors[buffer] = np.zeros(shape, np.float32)
    assert 2 in check_architecture(SAMPLES[sample].family, tensors, config)
    for slices in planned(tensors, config, tp=2).slices:
        assert (slices[buffer].shape, slices[buffer].add_after_reduce) == (shape, False)


@pytest.mark.parametrize(
    ("sample", "mlp", "activation", "before"),
    [
        ("gpt_neox", "gpt_neox.layers.0.mlp", "act", "dense_h_to_4h"),
        ("falcon-grouped", "transformer.h.0.mlp", "act", "dense_h_to_4h"),
        ("bloom", "transformer.h.0.mlp", "gelu_impl", "dense_h_to_4h"),
        ("gpt_bigcode-multi-query", "transformer.h.0.mlp", "act", "c_fc"),
    ],
)
def test_awqs_activation_scales_follow_their_features(stored, sample, mlp, activation, before):
    tensors, config = stored(sample)
    scales, bias = f"{mlp}.{activation}.scales", f"{mlp}.{before}.bias"
    tensors[scales] = tensors[bias]
    for rank in shards(tensors, config, tp=4):
        np.testing.assert_array_equal(rank[scales], rank[bias], strict=True)


def test_pruned_heads_are_refused_a_cut(stored):
    tensors, config = stored("bert")
    name = "bert.encoder.layer.1.attention.self.query.weight"
    tensors[name] = tensors[name][:36]
    with pytest.raises(dw.PlanError, match=r"layer\.1\.attention\.self\.query\.weight .* 36 features"):
        planned(tensors, config, tp=2)


def test_bigcodes_cross_attention_is_refused_a_cut():
    model = SAMPLES["gpt_bigcode-head-by-head"].but(add_cross_attention=True).build()
    tensors, config = shapes_of(model), model.config.to_dict()
    with pytest.raises(dw.PlanError, match="cross-attention has no defined layout"):
        planned(tensors, config, tp=2)
    assert len(planned(tensors, config, pp=2).slices) == 2


@pytest.mark.parametrize(
    ("sample", "tp", "valid"),
    [
        ("falcon-multi-query", 3, "1, 2, 4, 8"),
        ("falcon-grouped", 16, "1, 2, 4, 8"),
        ("bloom", 3, "1, 2, 4, 8"),
        ("bart", 8, "1, 2, 4"),
    ],
)
def test_a_cut_inside_a_head_is_refused_with_the_valid_sizes(stored, sample, tp, valid):
    with pytest.raises(dw.PlanError, match=rf"attention heads\.\nValid tp for this model: {valid}\.$"):
        planned(*stored(sample), tp=tp)
