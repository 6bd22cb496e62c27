"""Each rank's packed tensors are dequantised on their own, and must give its part of the whole weight."""

import json

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dask_weights as dw
from tests.support.checkpoints import llama, save
from tests.support.planning import planned, shaped, shards

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
SIZES = {"layers": 1, "hidden": 64, "heads": 4, "kv_heads": 2, "head_size": 32, "intermediate": 256}
DOWN, GATE = "model.layers.0.mlp.down_proj", "model.layers.0.mlp.gate_proj"


def pack(values, bits):
    """Along the last dim, as one little-endian stream of bits."""
    stream = (values[..., None] >> np.arange(bits) & 1).astype(np.uint8).reshape(len(values), -1)
    return np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view(np.int32)


def unpack(words, bits):
    stream = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), axis=1, bitorder="little")
    return stream.reshape(len(words), -1, bits) @ (1 << np.arange(bits))


def awq_pack(values):
    return pack(values.reshape(len(values), -1, 8)[..., AWQ_ORDER].reshape(values.shape), 4)


def awq_unpack(words):
    return unpack(words, 4).reshape(len(words), -1, 8)[..., np.argsort(AWQ_ORDER)].reshape(len(words), -1)


def integers(random, shape, bits, group):
    outputs, inputs = shape
    groups = 1 if group == -1 else inputs // group
    values, zeros = (random.integers(1 << bits, size=(rows, outputs)) for rows in (inputs, groups))
    return (
        values,
        zeros,
        random.random((groups, outputs)).astype(np.float16),
        np.arange(inputs) * groups // inputs,
    )


def gptq(bits, group, act_order=False):
    def quantize(random, shape):
        values, zeros, scales, g_idx = integers(random, shape, bits, group)
        g_idx = random.permutation(g_idx) if act_order else g_idx
        stored = {"qweight": pack(values.T, bits).T, "qzeros": pack(zeros, bits), "scales": scales}
        return stored | {"g_idx": g_idx.astype(np.int32)}, ((values - zeros[g_idx]) * scales[g_idx]).T

    def dequantize(held):
        values = unpack(held["qweight"].T, bits).T
        # Like vLLM's kernels, this ignores g_idx without act-order.
        groups = (
            held["g_idx"] if act_order else np.arange(len(values)) // (len(values) if group == -1 else group)
        )
        assert len(held["g_idx"]) == len(values)
        return ((values - unpack(held["qzeros"], bits)[groups]) * held["scales"][groups]).T

    return (
        {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": act_order},
        quantize,
        dequantize,
    )


def awq(group):
    def quantize(random, shape):
        values, zeros, scales, groups = integers(random, shape, 4, group)
        stored = {"qweight": awq_pack(values), "qzeros": awq_pack(zeros), "scales": scales}
        return stored, ((values - zeros[groups]) * scales[groups]).T

    def dequantize(held):
        values = awq_unpack(held["qweight"])
        groups = np.arange(len(values)) // (len(values) if group == -1 else group)
        return ((values - awq_unpack(held["qzeros"])[groups]) * held["scales"][groups]).T

    return {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"}, quantize, dequantize


def fp8(config, leaf, scale_shape, block=None):
    def dequantize(held):
        weight, scale = held["weight"].astype(np.float32), held[leaf]
        if block:
            return weight * np.kron(scale, np.ones(block))
        return weight * (scale[:, None] if scale.ndim == 1 else scale)

    def quantize(random, shape):
        stored = {
            "weight": random.normal(size=shape).astype(ml_dtypes.float8_e4m3fn),
            leaf: np.asarray(random.random(scale_shape(*shape)), np.float32),
            "input_scale": np.ones((), np.float32),
        }
        return stored, dequantize(stored)

    return config, quantize, dequantize


def fp8_blocks(n, k):
    config = {"quant_method": "fp8", "weight_block_size": [n, k]}
    return fp8(config, "weight_scale_inv", lambda o, i: (o // n, i // k), (n, k))


def compressed_act_order(group):
    """As compressed-tensors wrote it before it dropped `weight_g_idx`."""

    def dequantize(held):
        return (unpack(held["weight_packed"], 4) - 8) * held["weight_scale"][:, held["weight_g_idx"]]

    def quantize(random, shape):
        values, _, scales, g_idx = integers(random, shape, 4, group)
        stored = {
            "weight_packed": pack(values.T, 4),
            "weight_scale": scales.T,
            "weight_shape": np.array(shape),
        }
        stored["weight_g_idx"] = random.permutation(g_idx).astype(np.int32)
        return stored, dequantize(stored)

    return compressed("pack-quantized", num_bits=4, strategy="group", group_size=group), quantize, dequantize


def smoothed(scheme):
    """With ModelOpt's scale for each input."""

    def dequantize(held):
        return scheme[2](held) * held["pre_quant_scale"]

    def quantize(random, shape):
        stored = scheme[1](random, shape)[0] | {"pre_quant_scale": random.random(shape[1])}
        return stored, dequantize(stored)

    return scheme[0], quantize, dequantize


def compressed(layout="float-quantized", **weights):
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"group_0": {"weights": weights}},
    }


SCHEMES = {
    **{
        f"gptq-{bits}-{group}-{order}": gptq(bits, group, order)
        for bits in (2, 3, 4, 8)
        for group, order in [(32, False), (32, True), (16, False), (-1, False)]
    },
    **{f"awq-{group}": awq(group) for group in (16, 32, -1)},
    "fp8-tensor": fp8({"quant_method": "fp8"}, "weight_scale", lambda o, i: ()),
    "fp8-block": fp8_blocks(8, 16),
    "fbgemm": fp8({"quant_method": "fbgemm_fp8"}, "weight_scale", lambda o, i: (o, 1)),
    "modelopt": fp8({"quant_method": "modelopt"}, "weight_scale", lambda o, i: (o,)),
    "modelopt-smoothed": smoothed(fp8({"quant_algo": "FP8"}, "weight_scale", lambda o, i: ())),
    "mistral": fp8({"qformat_weight": "fp8_e4m3"}, "qscale_weight", lambda o, i: (1,)),
    "deepseek-v4": fp8(fp8_blocks(8, 8)[0], "scale", lambda o, i: (o // 8, i // 8), (8, 8)),
    "compressed-act-order": compressed_act_order(16),
    "compressed-tensor": fp8(compressed(strategy="tensor"), "weight_scale", lambda o, i: (1,)),
    "compressed-channel": fp8(compressed(strategy="channel"), "weight_scale", lambda o, i: (o, 1)),
    "compressed-block": fp8(
        compressed(strategy="block", block_structure=[16, 8]),
        "weight_scale",
        lambda o, i: (o // 16, i // 8),
        (16, 8),
    ),
}


def quantized(scheme, **sizes):
    """The stored tensors, their config, and the same model with its weights dequantised."""
    settings, quantize, _ = scheme
    plain, config = llama(**sizes)
    tensors, random = dict(plain), np.random.default_rng(0)
    for name in [name for name in plain if name.endswith("_proj.weight")]:
        stored, plain[name] = quantize(random, tensors.pop(name).shape)
        tensors |= {name.removesuffix("weight") + leaf: array for leaf, array in stored.items()}
    return tensors, config | {"quantization_config": settings}, plain


@pytest.mark.parametrize("tp", [2, 4])
@pytest.mark.parametrize("name", SCHEMES)
def test_a_ranks_tensors_dequantise_to_its_part_of_the_weight(name, tp):
    tensors, config, plain = quantized(SCHEMES[name], **SIZES)
    for rank, shard in enumerate(shards(tensors, config, tp=tp)):
        for module in [name.removesuffix("weight") for name in plain if name.endswith("_proj.weight")]:
            held = {
                name.removeprefix(module): array for name, array in shard.items() if name.startswith(module)
            }
            whole, kind = plain[module + "weight"], module.split(".")[-2]
            if kind in ("k_proj", "v_proj"):
                expected = np.split(whole, 2)[rank * 2 // tp]
            else:
                expected = np.split(whole, tp, axis=int(kind in ("o_proj", "down_proj")))[rank]
            assert_array_equal(SCHEMES[name][2](held), expected, err_msg=module)


@pytest.mark.parametrize("name", ["gptq-4-32-False", "awq-32", "fp8-block", "compressed-block"])
def test_bits_and_group_sizes_written_as_floats_are_taken_as_transformers_takes_them(name):
    tensors, config, _ = quantized(SCHEMES[name], **SIZES)
    rewritten = json.loads(json.dumps(config), parse_int=float)
    assert planned(tensors, rewritten, tp=2) == planned(tensors, config, tp=2)


def shapes_of(tensors, config, module):
    slices = planned(tensors, config, tp=2).slices[1]
    return {p.name.removeprefix(module + "."): p.shape for p in slices if p.name.startswith(module)}


@pytest.mark.parametrize(("act_order", "groups"), [(False, 4), (True, 8), (None, 8)])
def test_gptq_keeps_whole_scales_unless_the_config_rules_out_act_order(act_order, groups):
    tensors, config, _ = quantized(gptq(4, 32), **SIZES)
    settings = {
        key: value
        for key, value in (config["quantization_config"] | {"desc_act": act_order}).items()
        if value is not None
    }
    shapes = shapes_of(tensors, config | {"quantization_config": settings}, DOWN)
    assert shapes == {"qweight": (16, 64), "qzeros": (groups, 8), "scales": (groups, 64), "g_idx": (128,)}


def test_gptq_settings_that_vary_by_module_are_read_from_the_shapes():
    tensors, config, _ = quantized(gptq(4, 32), **SIZES)
    tensors |= {name: t for name, t in quantized(gptq(8, 64), **SIZES)[0].items() if name.startswith(DOWN)}
    with pytest.raises(dw.PlanError, match=r"down_proj.* does not suit"):
        planned(tensors, config, tp=2)
    config["quantization_config"]["dynamic"] = {
        r"+:.*down_proj": {"bits": 8, "group_size": 64},
        "-:.*gate$": {},
    }
    assert shapes_of(tensors, config, DOWN) == {
        "qweight": (32, 64),
        "qzeros": (2, 16),
        "scales": (2, 64),
        "g_idx": (128,),
    }


def test_a_fused_quantised_module_is_cut_block_by_block():
    scheme = gptq(4, 16)
    stored, weight = scheme[1](np.random.default_rng(0), (64, 32))
    tensors = {f"h.0.gate_up.{leaf}": array for leaf, array in stored.items()}
    shard = shards(
        tensors, {"quantization_config": scheme[0]}, tp=2, tp_plan={"h.*.gate_up": "packed_colwise"}
    )[1]
    held = {leaf: shard[f"h.0.gate_up.{leaf}"] for leaf in stored}
    assert_array_equal(scheme[2](held), weight[np.r_[16:32, 48:64]])


def test_block_scales_follow_their_weight_and_cache_scales_stay_whole():
    tensors, config, _ = quantized(fp8_blocks(8, 8))
    tensors["model.layers.0.self_attn.k_scale"] = np.ones((), np.float32)
    assert shapes_of(tensors, config, GATE) == {
        "weight": (32, 32),
        "weight_scale_inv": (4, 4),
        "input_scale": (),
    }


@pytest.mark.parametrize(
    ("scheme", "sizes", "message"),
    [
        (
            fp8_blocks(8, 8),
            {"intermediate": 40},
            r"gate_proj.weight 2 ways: the cut falls inside .* block of \[8, 8\]",
        ),
        (awq(16), {"intermediate": 48}, r"down_proj.qweight 2 ways: .*group size 16"),
        (gptq(4, 16), {"intermediate": 48}, r"down_proj.qweight 2 ways: .*group size 16"),
        (gptq(4, 16, True), {"intermediate": 48}, r"down_proj.qweight 2 ways: .*group size 16"),
        (gptq(3, -1), SIZES | {"intermediate": 96}, "inside a packed run of 32 3-bit values"),
        (awq(-1), {"intermediate": 40}, "gate_proj.qweight 2 ways: .*inside a packed run of 8 4-bit values"),
    ],
)
def test_a_cut_inside_a_block_a_group_or_a_word_is_refused(scheme, sizes, message):
    tensors, config, _ = quantized(scheme, **sizes)
    with pytest.raises(dw.PlanError, match=message + r".*\nValid tp for this model: 1\."):
        planned(tensors, config, tp=2)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("awq-16", None, "qweight 2 ways: it looks quantised, but the config has no quantization_config"),
        ("fp8-tensor", None, "weight 2 ways: it looks quantised"),
        ("awq-16", {"quant_method": "hqq"}, "qweight 2 ways: .* quantised with 'hqq'"),
        ("awq-16", {"load_in_8bit": True}, "'bitsandbytes'"),
        ("awq-16", "yes", "quantised with 'yes'"),
        ("awq-16", {"quant_method": "fp8"}, "not in a form of 'fp8'"),
        ("awq-16", awq(16)[0] | {"version": "gemv"}, "AWQ in the 'gemv' layout"),
        ("awq-16", awq(32)[0], "does not suit"),
        ("awq-16", gptq(4, 16)[0], "does not suit"),
        ("gptq-4-16-False", awq(16)[0], "does not suit|but the config gives"),
        ("gptq-4-16-False", gptq(4, 16)[0] | {"checkpoint_format": "marlin"}, "'marlin' format"),
        ("gptq-4-16-False", gptq(5, 16)[0], "5 bits"),
        ("gptq-4-16-False", gptq(4, 0)[0], "group size 0"),
        ("gptq-4-16-False", gptq(4, 16)[0] | {"dynamic": 3}, "no usable quantization_config"),
        ("fp8-block", {"quant_method": "fp8"}, "not per tensor, per channel, or per block"),
        ("fp8-block", {"quant_method": "fp8", "weight_block_size": [0, 8]}, "block size"),
        ("compressed-act-order", compressed_act_order(32)[0], "suit none of the bit widths and group sizes"),
        ("compressed-act-order", compressed("marlin-24"), "compressed-tensors in the 'marlin-24' format"),
        ("fp8-tensor", compressed("pack-quantized"), "compressed-tensors in the 'pack-quantized' format"),
    ],
)
def test_what_is_not_surely_understood_loads_by_pipeline_and_is_refused_a_cut_by_name(
    name, settings, message
):
    tensors, config, _ = quantized(SCHEMES[name])
    config["quantization_config"] = settings
    with pytest.raises(dw.PlanError, match=message):
        planned(tensors, config, tp=2)
    assert sum(map(len, planned(tensors, config, pp=2).slices)) == len(tensors)


@pytest.mark.parametrize("name", ["gptq-4-16-False", "awq-16", "fp8-block", "compressed-channel"])
@pytest.mark.parametrize("described", [True, False])
def test_a_cast_leaves_quantised_weights_and_their_scales_alone(name, described):
    tensors, config, _ = quantized(SCHEMES[name])
    tensors[DOWN + ".bias"] = np.zeros(32, np.float32)
    for piece in planned(tensors, config if described else {}, dtype="bfloat16").slices[0]:
        kept = "_proj." in piece.name and not piece.name.endswith("bias")
        assert piece.dtype == (str(tensors[piece.name].dtype) if kept else "bfloat16"), piece.name


def test_a_cast_spares_bitsandbytes_state_and_the_scales_of_stacked_experts():
    kept = ["a.weight", "a.weight.absmax", "a.weight.quant_map", "experts.up_scale_inv", "attn.k_scale"]
    tensors = shaped(dict.fromkeys([*kept, "a.bias", "experts.up_bias", "experts.gain"], (2,)), "float32")
    slices = planned(tensors | shaped({"experts.up": (2,)}, "float8_e4m3fn"), {}, dtype="float16").slices[0]
    assert [piece.name for piece in slices if piece.dtype == "float32"] == kept


@pytest.mark.parametrize("name", ["gptq-3-32-True", "awq-32", "fp8-block"])
def test_a_store_gives_the_same_bits_and_is_aligned_to_the_packing(tmp_path, name):
    tensors, config, _ = quantized(SCHEMES[name], **SIZES)
    tensors = {name: array.copy(order="C") for name, array in tensors.items()}
    dw.convert(save(tmp_path / "model", tensors, config), tmp_path / "model.zarr")
    shard = dw.load_rank(tmp_path / "model.zarr", 3, tp=4, device="cpu")
    for name, expected in shards(tensors, config, tp=4)[3].items():
        assert (shard[name].dtype, shard[name].tobytes()) == (expected.dtype, expected.tobytes()), name
    assert shard.stats.bytes_transferred <= 1.05 * shard.slices.nbytes


@pytest.mark.parametrize("name", ["gptq-4-32-False", "gptq-4-32-True", "awq-32", "fp8-block", "fp8-tensor"])
def test_quantised_experts_go_to_their_ranks_and_are_cut_there(name):
    dense, config, _ = quantized(SCHEMES[name], **SIZES)
    _, quantize, dequantize = SCHEMES[name]
    tensors, plain = {key: value for key, value in dense.items() if ".mlp." not in key}, {}
    tensors["model.layers.0.mlp.gate.weight"] = np.ones((4, 64), np.float32)
    for expert in range(4):
        for kind, shape in {"gate_proj": (128, 64), "up_proj": (128, 64), "down_proj": (64, 128)}.items():
            stored, plain[expert, kind] = quantize(np.random.default_rng(len(plain)), shape)
            tensors |= {f"model.layers.0.mlp.experts.{expert}.{kind}.{leaf}": v for leaf, v in stored.items()}
    config |= {"model_type": "qwen3_moe", "num_experts": 4, "moe_intermediate_size": 128}

    for rank, shard in enumerate(shards(tensors, config, tp=4, ep=2)):
        for (expert, kind), whole in plain.items():
            module = f"model.layers.0.mlp.experts.{expert}.{kind}."
            held = {key.removeprefix(module): array for key, array in shard.items() if key.startswith(module)}
            assert bool(held) == (expert // 2 == rank // 2)
            if held:
                assert_array_equal(dequantize(held), np.split(whole, 2, int(kind == "down_proj"))[rank % 2])
