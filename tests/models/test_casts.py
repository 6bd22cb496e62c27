"""A cast leaves alone what the model's own library keeps in float32, and a quantised weight's companions."""

import importlib
import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.core_model_loading import revert_weight_conversion
from transformers.initialization import no_init_weights

import dask_weights as dw
from dask_weights import plugins
from dask_weights.models.casts import target_dtypes
from dask_weights.testing import checkpoint_of
from tests.support.planning import offering, shaped

# We keep these in every model, though transformers does so only in some.
EVERYWHERE = re.compile("A_log|e_score_correction_bias|expert_bias")
# Either a list of names, or a parameter or stored buffer that is made in float32.
KEEPS_FLOAT32 = re.compile(
    r"_keep_in_fp32_modules\w* = \[[^\]]"
    r"|nn\.(?:Parameter|Buffer)\((?!.*persistent=False)\s*.*dtype=torch\.float32"
)
EXPERTS = {"n_routed_experts": 2, "n_shared_experts": 1, "num_experts_per_tok": 1, "first_k_dense_replace": 1}
OCR = EXPERTS | {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]}
# The default configs of these build no model.
SETTINGS = {
    "dots1": EXPERTS,
    "reformer": {"is_decoder": True},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "deepseek_ocr2_text": OCR,
    "deepseek_ocr2": {"text_config": OCR},
}


def left_alone(names, config, dtype, others=None):
    checkpoint = checkpoint_of(shaped(dict.fromkeys(names, (2, 2)), "float32") | (others or {}), config)
    dtypes = target_dtypes(checkpoint, dtype, plugins.precisions)
    return {name for name in names if dtypes[name] == "float32"}


def models_with_float32():
    """The largest class of each model type, in each module of transformers that keeps anything in float32."""
    for path in sorted((Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")):
        if "32" in (source := path.read_text()) and KEEPS_FLOAT32.search(source):
            module = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
            names = [name for name in module.__all__ if not name.endswith("PreTrainedModel")]
            names.sort(key=lambda name: name.endswith(("ForCausalLM", "ForConditionalGeneration", "LMHead")))
            kinds = [getattr(module, name) for name in names]
            yield from {
                kind.config_class: kind for kind in kinds if getattr(kind, "config_class", None)
            }.values()


def shallow(config):
    """Four layers show every kind of layer, in a fraction of the time."""
    for key, value in vars(config).items():
        if key in ("num_hidden_layers", "num_layers", "depth") and isinstance(value, int):
            vars(config)[key] = min(value, 4)
        elif isinstance(value, transformers.PreTrainedConfig):
            shallow(value)
    return config


def differences(model, config):
    """Where we and transformers disagree, under the modules' names and under those that it saves."""
    tensors = {name: tensor for name, tensor in model.state_dict().items() if tensor.is_floating_point()}
    for dtype in ("bfloat16", "float16"):
        patterns = [*(model._keep_in_fp32_modules_strict or ())]
        patterns += (model._keep_in_fp32_modules or ()) if dtype == "float16" else ()
        kept = {
            name
            for name, tensor in tensors.items()
            if tensor.dtype == torch.float32 or any(re.search(pattern, name) for pattern in patterns)
        }
        saved = revert_weight_conversion(model, {name: tensors[name] for name in kept})
        expected = kept | saved.keys() | set(filter(EVERYWHERE.search, tensors))
        yield from expected ^ left_alone(expected | tensors.keys(), config, dtype)


def test_the_table_is_transformers_own_for_every_model_type():
    wrong, seen = {}, set()
    for kind in models_with_float32():
        model_type = kind.config_class.model_type
        config = kind.config_class(**SETTINGS.get(model_type, {}))
        stored = config.to_dict()
        with torch.device("meta"), no_init_weights():
            model = kind._from_config(shallow(config), dtype=torch.bfloat16)
        seen.add(model_type)
        if names := {re.sub(r"\.\d+\.", ".*.", name) for name in differences(model, stored)}:
            wrong[model_type] = sorted(names)[:8]
    assert not wrong
    # No other type keeps anything. Kimi K2 is DeepSeek-V3 under a type that only its own code declares.
    ours = plugins.catalog().precisions["transformers"]
    assert {*ours.float32, *ours.not_float16} - seen == {"*", "kimi_k2"}


def test_the_table_is_diffusers_own_for_every_class():
    from diffusers import models

    kept = {kind: getattr(getattr(models, kind), "_keep_in_fp32_modules", None) for kind in dir(models)}
    theirs = {kind: {f".{name}." for name in names} for kind, names in kept.items() if names}
    ours = plugins.catalog().precisions["diffusers"].float32
    assert {kind: set(names) for kind, names in ours.items()} == theirs


def test_each_model_of_a_pipeline_keeps_its_own():
    components = {"transformer": {"_class_name": "WanTransformer3DModel"}, "text": {"model_type": "umt5"}}
    kept = {"transformer/blocks.0.norm1.weight", "transformer/scale_shift_table", "text/block.0.wo.weight"}
    cast = {
        "vae/blocks.0.norm1.weight",
        "transformer/blocks.0.norm1_x.weight",
        "transformer/block.0.wo.weight",
    }
    assert left_alone(kept | cast, {"components": components | {"vae": {}}}, "float16") == kept


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    """A DeepSeek-V3 in float32, and what transformers makes of it in bfloat16."""
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size", "vocab_size"), 16)
    sizes |= dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim"), 4)
    sizes |= dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 2)
    model = transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config(**sizes, **EXPERTS, n_group=1))
    model.model.layers[1].mlp.gate.e_score_correction_bias.copy_(torch.tensor([5.001, 5.002]))
    model.save_pretrained(folder := tmp_path_factory.mktemp("deepseek"))
    narrow = transformers.DeepseekV3ForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    return folder, revert_weight_conversion(narrow, narrow.state_dict())


@pytest.mark.parametrize("way", ["load_rank", "iter_weights", "convert", "export"])
def test_every_way_to_cast_gives_what_transformers_gives(deepseek, tmp_path, way):
    folder, expected = deepseek
    if way == "load_rank":
        tensors = dw.load_rank(folder, dtype="bfloat16", device="cpu").to_torch()
    elif way == "iter_weights":
        tensors = dict(dw.iter_weights(folder, dtype="bfloat16"))
    elif way == "convert":
        dw.convert(folder, tmp_path / "store", dtype="bfloat16")
        tensors = dict(dw.iter_weights(tmp_path / "store"))
    else:
        dw.export(folder, tmp_path / "export", dtype="bfloat16")
        tensors = load_file(tmp_path / "export/model.safetensors")
    assert tensors["model.layers.1.mlp.gate.e_score_correction_bias"].dtype == torch.float32
    torch.testing.assert_close(dict(tensors), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("stored", "dtype", "expected"),
    [
        ("bfloat16", "float32", "float32"),
        ("bfloat16", "float16", "bfloat16"),
        ("float32", "float64", "float64"),
    ],
)
def test_what_is_kept_in_float32_is_widened_if_asked_and_never_rounded(stored, dtype, expected):
    checkpoint = checkpoint_of(shaped({"mixer.A_log": (2,)}, stored))
    assert target_dtypes(checkpoint, dtype, plugins.precisions) == {"mixer.A_log": expected}


def test_a_plugin_can_name_more():
    with plugins.registered(offering(precisions=[dw.Precision("mine", {"novel": [".decay."]})])):
        config = {"model_type": "larger", "text_config": {"model_type": "novel"}}
        assert left_alone(["h.decay", "h.decay_rate"], config, "bfloat16") == {"h.decay"}
        assert not left_alone(["h.decay"], {"model_type": "other"}, "bfloat16")


@pytest.mark.parametrize(
    ("weight", "dtype", "companions"),
    [
        ("e.down_proj", "uint8", ["e.down_proj_input_scale", "e.down_proj_weight_scale_2"]),
        ("e.down_proj", "int8", ["e.down_proj_scale_inv"]),
        ("e.down_proj", "float8_e4m3fn", ["e.down_proj_scale", "e.down_proj_activation_scale"]),
        ("e.down_proj_blocks", "uint8", ["e.down_proj_scales"]),
        ("m.weight", "uint8", ["m.weight_scale_2", "m.input_scale", "m.pre_quant_scale", "m.k_bias"]),
        ("m.weight", "float8_e4m3fn", ["m.scale", "m.qscale_weight", "attn.k_fake_quantizer.qscale_act"]),
        ("m.weight_packed", "int32", ["m.weight_scale", "m.weight_global_scale", "attn.k_zero_point"]),
        ("m.weight._data", "int8", ["m.weight._scale", "m.weight._shift"]),
        ("m._weight_qdata", "int8", ["m._weight_scale"]),
    ],
)
def test_no_companion_of_a_quantised_weight_is_cast(weight, dtype, companions):
    others = ["e.down_proj_bias", "e.router", "m.bias", "norm.weight", "norm.scale"]
    assert left_alone([*companions, *others], {}, "bfloat16", shaped({weight: (2, 2)}, dtype)) == {
        *companions
    }
