"""Each format's own library writes a model, and dequantises every rank's slices to its part of the whole."""

import copy
import json
import re
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import dask_weights as dw

SIZES = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
LAYER = "model.layers.0."
LINEAR = [f"self_attn.{kind}_proj" for kind in "qkvo"] + [
    f"mlp.{kind}_proj" for kind in ("gate", "up", "down")
]
MIXTURES = {
    "gpt_oss": {"num_local_experts": 4},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 128},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
}
# (tp, ep)
EXPERT_LAYOUTS = [(2, 1), (1, 2), (2, 2), (4, 2)]


def model_of(model_type="llama", **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | MIXTURES.get(model_type, {}) | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    config.architectures = [type(model).__name__]
    return model.requires_grad_(False)


def ranks(folder, tp, ep=1, **options):
    for rank in range(max(tp, ep)):
        yield rank, dw.load_rank(folder, rank, tp=tp, ep=ep, device="cpu", **options).to_torch()


def below(tensors, prefix):
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def assert_same(actual, expected):
    assert expected.float().std() > 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_linear_modules_dequantise(folder, dequantise, sizes=(2, 4), modules=LINEAR):
    """`dequantise(tensors, shape, module)` gives a weight of that shape from one module's tensors."""
    stored = load_file(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    hidden, width, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    shapes = [(4 * head, hidden), *[(2 * head, hidden)] * 2, (hidden, 4 * head)]
    shapes = dict(zip(LINEAR, [*shapes, (width, hidden), (width, hidden), (hidden, width)], strict=True))
    whole = {name: dequantise(below(stored, f"{LAYER}{name}."), shapes[name], name) for name in modules}
    for tp in sizes:
        for rank, shard in ranks(folder, tp, dtype="float16"):
            for name, weight in whole.items():
                if name.endswith(("k_proj", "v_proj")):
                    part = weight.chunk(2)[rank * 2 // tp]
                else:
                    part = weight.chunk(tp, dim=int(name.endswith(("o_proj", "down_proj"))))[rank]
                assert_same(dequantise(below(shard, f"{LAYER}{name}."), part.shape, name), part)


def assert_stacks_dequantise(folder, dequantise, alternating=False, layouts=EXPERT_LAYOUTS, **options):
    """`dequantise(tensors)` gives [experts, out, in] from a stack's tensors, by what follows its name."""
    stored = load_file(folder / "model.safetensors")
    [experts] = {found[0] for name in stored if (found := re.match(r".*\.experts\.", name))}
    gate_up, down = (dequantise(below(stored, experts + name)) for name in ("gate_up_proj", "down_proj"))
    for tp, ep in layouts:
        ways = max(1, tp // ep)
        for rank, shard in ranks(folder, tp, ep, dtype="float16", **options):
            own, part = divmod(rank, ways)
            blocks = gate_up.chunk(ep)[own].chunk(1 if alternating else 2, dim=1)
            expected = torch.cat([block.chunk(ways, dim=1)[part] for block in blocks], dim=1)
            assert_same(dequantise(below(shard, experts + "gate_up_proj")), expected)
            expected = down.chunk(ep)[own].chunk(ways, dim=2)[part]
            assert_same(dequantise(below(shard, experts + "down_proj")), expected)
            for name in (name for name in stored if name.endswith("_proj_input_scale")):
                assert torch.equal(
                    shard[name], stored[name].chunk(ep)[own] if stored[name].ndim else stored[name]
                )


def rewrite(folder, tensors=None, **settings):
    if tensors is not None:
        save_file(
            {name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors"
        )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))


def compressed(folder, presets, **settings):
    """Saves a Llama with a preset for each target, and gives the library's dequantiser for it."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import BaseCompressor, ModelCompressor

    groups = {name: quantization.preset_name_to_scheme(name, [target]) for target, name in presets.items()}
    for weights in (group.weights for group in groups.values()):
        weights.group_size = weights.group_size and min(weights.group_size, 32)
        weights.block_structure = weights.block_structure and [16, 32]
    model = model_of()
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"], **settings)
    quantization.apply_quantization_config(model, config, show_progress=False)
    # Calibration is another library's. Scales that differ everywhere serve the test better.
    for name, tensor in model.named_parameters():
        if name.endswith("_global_scale"):
            tensor.data.fill_(0.5)
        elif name.endswith("_scale"):
            tensor.data.copy_(2.0 ** torch.randint(-8, -4, tensor.shape))
        elif name.endswith("weight_zero_point") and "ASYM" in str(presets):
            tensor.data.copy_(torch.randint(-3, 3, tensor.shape))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)

    def dequantise(tensors, shape, module):
        scheme = model.get_submodule(LAYER + module).quantization_scheme
        tensors |= {"weight_shape": torch.tensor(shape)} if "weight_shape" in tensors else {}
        return BaseCompressor.get_value_from_registry(scheme.format).decompress(tensors, scheme)["weight"]

    return dequantise


@pytest.mark.parametrize(
    "preset",
    [
        "W4A16",
        "W4A16_ASYM",
        "W3A16",
        "W8A16",
        "W8A8",
        "FP8",
        "FP8_DYNAMIC",
        "FP8_BLOCK",
        "NVFP4",
        "MXFP4A16",
        "MXFP8A16",
    ],
)
def test_compressed_tensors(tmp_path, preset):
    assert_linear_modules_dequantise(tmp_path, compressed(tmp_path, {"Linear": preset}))


def test_compressed_tensors_with_a_scheme_for_each_kind_of_module(tmp_path):
    presets = {"re:.*[qkv]_proj": "FP8", "re:.*o_proj": "W8A16", "re:.*(gate|up)_proj": "NVFP4"}
    assert_linear_modules_dequantise(tmp_path, compressed(tmp_path, presets | {"re:.*down_proj": "W4A16"}))


@pytest.mark.parametrize("known", [True, False])
def test_cache_scales_follow_their_heads(tmp_path, known):
    cache = {"num_bits": 8, "type": "float", "strategy": "attn_head"}
    compressed(tmp_path, {"Linear": "FP8"}, kv_cache_scheme=cache)
    stored = load_file(tmp_path / "model.safetensors")
    keys, values, queries = (f"{LAYER}self_attn.{kind}_scale" for kind in "kvq")
    assert stored[keys].shape == stored[values].shape == (2, 1, 1)
    for name, heads in {keys: 2, values: 2, queries: 4}.items():
        stored[name] = torch.rand(heads, 1, 1)
    rewrite(tmp_path, stored, model_type="llama" if known else "novel")
    options = {} if known else {"tp_plan": transformers.LlamaConfig.base_model_tp_plan}
    for tp in (2, 4):
        for rank, shard in ranks(tmp_path, tp, dtype="bfloat16", **options):
            assert torch.equal(shard[queries], stored[queries].chunk(tp)[rank])
            for name in (keys, values):
                assert torch.equal(shard[name], stored[name].chunk(2)[rank * 2 // tp])

    rewrite(tmp_path, stored | {keys: torch.rand(3)})
    with pytest.raises(
        dw.PlanError, match=r"k_scale 2 ways: its shape \[3\] is neither one scale nor one for"
    ):
        dw.plan(tmp_path, tp=2, **options)


def exported(folder, model, recipe):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    recipe = copy.deepcopy(getattr(mtq, recipe + "_CFG"))
    recipe["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    mtq.quantize(model, recipe, lambda model: model(torch.arange(32)[None]))
    export_hf_checkpoint(model, export_dir=folder)


def by_modelopt(tensors, *_):
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor

    weight, scale = tensors["weight"], tensors["weight_scale"]
    if weight.dtype == torch.uint8:
        whole = NVFP4QTensor(torch.Size([*weight.shape[:-1], 2 * weight.shape[-1]]), torch.float32, weight)
        return whole.dequantize(scale=scale, double_scale=tensors["weight_scale_2"], block_sizes={-1: 16})
    if scale.dtype == torch.uint8:
        return MXFP8QTensor(weight.shape, torch.float32, weight).dequantize(scale=scale)
    whole = FP8QTensor(weight.shape, torch.float32, weight)
    if scale.ndim == 4:
        return whole.dequantize(scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
    return whole.dequantize(scale=scale.reshape(-1, *[1] * (weight.ndim - 1)))


@pytest.mark.parametrize(
    "recipe", ["FP8_DEFAULT", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8_DEFAULT", "NVFP4_DEFAULT"]
)
def test_modelopt(tmp_path, recipe):
    exported(tmp_path, model_of(), recipe)
    assert_linear_modules_dequantise(tmp_path, by_modelopt)
    # Its older releases wrote only hf_quant_config.json.
    rewrite(tmp_path, quantization_config=None)
    assert_linear_modules_dequantise(tmp_path, by_modelopt, sizes=[2])


def test_modelopts_fp8_blocks(tmp_path):
    model = model_of(hidden_size=256, intermediate_size=256, head_dim=128)
    exported(tmp_path, model, "FP8_2D_BLOCKWISE_WEIGHT_ONLY")
    assert_linear_modules_dequantise(tmp_path, by_modelopt, sizes=[2])
    with pytest.raises(dw.PlanError, match=r"inside a quantisation block of \[128, 128\]"):
        dw.plan(tmp_path, tp=4)


def test_modelopts_int4_is_not_taken_for_nvfp4(tmp_path):
    exported(tmp_path, model_of(hidden_size=128), "INT4_BLOCKWISE_WEIGHT_ONLY")
    with pytest.raises(dw.PlanError, match="not in a form of 'modelopt' that can be cut"):
        dw.plan(tmp_path, tp=2)


def stack_by_modelopt(tensors):
    swapped = {"weight" if not leaf else leaf[1:]: t.mT if t.ndim == 3 else t for leaf, t in tensors.items()}
    return by_modelopt({leaf: tensor.contiguous() for leaf, tensor in swapped.items()})


@pytest.mark.parametrize("recipe", ["FP8_DEFAULT", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4_DEFAULT"])
@pytest.mark.parametrize("model_type", ["llama4_text", "gpt_oss"])
def test_modelopts_stacked_experts(tmp_path, model_type, recipe):
    exported(tmp_path, model_of(model_type), recipe)
    stored = load_file(tmp_path / "model.safetensors")
    # It writes one input scale for a whole stack. Other checkpoints have one for each expert.
    rewrite(
        tmp_path, stored | {name: torch.rand(4) for name in stored if name.endswith("down_proj_input_scale")}
    )
    alternating = model_type == "gpt_oss"
    assert_stacks_dequantise(tmp_path, stack_by_modelopt, alternating)

    rewrite(tmp_path, model_type="novel")
    plan = {"layers.*.{mlp,feed_forward}.experts.{gate_up,down}_proj": "grouped_gemm"}
    assert_stacks_dequantise(tmp_path, stack_by_modelopt, alternating, [(1, 2)], tp_plan=plan)


def stacks_replaced(folder, model, quantise, settings):
    """Saves the model with `quantise(name, stack)` in place of each stack of experts."""
    model.config.save_pretrained(folder)
    tensors = {}
    for name, tensor in model.state_dict().items():
        is_stack = name.endswith(("experts.gate_up_proj", "experts.down_proj"))
        tensors |= quantise(name, tensor) if is_stack else {name: tensor}
    rewrite(folder, tensors, quantization_config=settings)


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def by_transformers(tensors):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    given = {"weight": tensors[""], "weight_scale_inv": tensors["_scale_inv"]}
    return Fp8Dequantize(None).convert(given)["weight"]


def test_transformers_stacked_fp8_experts(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    settings = transformers.FineGrainedFP8Config(weight_block_size=(16, 32))
    quantiser = Fp8Quantize(SimpleNamespace(quantization_config=settings))
    model = model_of("qwen3_moe")
    stacks_replaced(tmp_path, model, lambda name, stack: quantiser.convert({name: stack}), settings.to_dict())
    assert_stacks_dequantise(tmp_path, by_transformers)

    rewrite(tmp_path, model_type="novel")
    plan = {
        "layers.*.mlp.experts.gate_up_proj": "packed_colwise",
        "layers.*.mlp.experts.down_proj": "rowwise",
    }
    assert_stacks_dequantise(tmp_path, by_transformers, tp_plan=plan)


def test_fp4_experts_under_the_fp8_method(tmp_path):
    def quantise(name, stack):
        count, outputs, inputs = stack.shape
        scales = random_bytes(count, outputs, inputs // 32, low=120, high=130).view(torch.float8_e8m0fnu)
        return {name: random_bytes(count, outputs, inputs // 2).view(torch.int8), name + "_scale_inv": scales}

    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    stacks_replaced(tmp_path, model_of("qwen3_moe"), quantise, settings)
    assert_stacks_dequantise(tmp_path, by_transformers)


def test_gpt_oss_mxfp4_experts(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    # transformers needs a GPU to write this format. Any bytes are valid in it.
    def quantise(name, stack):
        count, inputs, outputs = stack.shape
        shape = (count, outputs, inputs // 32)
        return {
            name + "_blocks": random_bytes(*shape, 16),
            name + "_scales": random_bytes(*shape, low=120, high=130),
        }

    def dequantise(tensors):
        return convert_moe_packed_tensors(tensors["_blocks"], tensors["_scales"]).mT

    stacks_replaced(tmp_path, model_of("gpt_oss", intermediate_size=192), quantise, {"quant_method": "mxfp4"})
    assert_stacks_dequantise(tmp_path, dequantise, alternating=True)
    with pytest.raises(dw.PlanError, match=r"4 ways: .* inside an 'mxfp4' group .*\nValid tp .*: 1, 2\."):
        dw.plan(tmp_path, tp=4)

    dw.convert(tmp_path, store := tmp_path / "store.zarr")
    for (_, converted), (_, plain) in zip(ranks(store, 2), ranks(tmp_path, 2), strict=True):
        torch.testing.assert_close(dict(converted), dict(plain), rtol=0, atol=0)
