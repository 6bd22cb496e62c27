"""FP8: a float8 `weight` of the usual shape, with one scale in all, one per output, or one per block."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import dask_weights as dw

_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", "weight_zero_point")
_FLOAT_FORMATS = ("float-quantized", "naive-quantized", "mixed-precision")


def read(config: Mapping[str, Any], tensors: Mapping[str, dw.StoredTensor]) -> dw.PackedWeight | None:
    blocks = _block_sizes(config)
    weight = tensors.get("weight")
    if weight is None or not weight.dtype.startswith("float8") or len(weight.shape) != 2:
        return None
    scales = {leaf: tensors[leaf].shape for leaf in _WEIGHT_SCALES if leaf in tensors}
    if not scales:
        raise dw.PlanError("its module has a float8 weight, but no weight_scale or weight_scale_inv")
    outputs, inputs = weight.shape
    by_output, by_input = {"weight": dw.Packing(0)}, {"weight": dw.Packing(1)}
    for leaf, shape in scales.items():
        fitting = [(n, k) for n, k in blocks if shape == (math.ceil(outputs / n), math.ceil(inputs / k))]
        if len(fitting) == 1:
            what = f"a quantisation block of {list(fitting[0])}"
            for dim, (side, size) in enumerate(zip((by_output, by_input), fitting[0], strict=True)):
                side["weight"] = dw.Packing(dim, size, size, what)
                side[leaf] = dw.Packing(dim, size, 1, what)
        elif shape in ((outputs,), (outputs, 1)):
            by_output[leaf] = dw.Packing(0)
        elif math.prod(shape) != 1:
            raise dw.PlanError(
                f"its {leaf} has shape {list(shape)}: for a weight of {list(weight.shape)} that is not per "
                "tensor, per channel, or per block of a size that the quantization_config gives"
            )
    # Scales per tensor, of the weight, its input or the KV cache, hold for every part.
    whole = [leaf for leaf, tensor in tensors.items() if math.prod(tensor.shape) == 1 and leaf != "bias"]
    return dw.PackedWeight(outputs, inputs, by_output, by_input, whole)


def _block_sizes(config: Mapping[str, Any]) -> set[tuple[int, int]]:
    sizes = [config.get("weight_block_size")]
    if "config_groups" in config:
        layout = config.get("format")
        if layout not in (None, *_FLOAT_FORMATS):
            raise dw.PlanError(f"compressed-tensors in the {layout!r:.40} format loads whole or by pipeline")
        for group in config["config_groups"].values():
            weights = group.get("weights") or {}
            sizes.append(weights.get("block_structure"))
            if weights.get("strategy") == "group":
                sizes.append([1, weights["group_size"]])
    pairs = {(size[0], size[1]) for size in sizes if size}
    if not all(type(n) is int and n > 0 for pair in pairs for n in pair):
        raise dw.PlanError("the quantization_config's block size is not two positive whole numbers")
    return pairs


@dw.hookimpl
def weights_quantizations() -> list[dw.Quantization]:
    methods = ["fp8", "fbgemm_fp8", "compressed-tensors", "compressed_tensors", "modelopt"]
    return [dw.Quantization("fp8", methods, read, "FP8 with scales per tensor, channel or block")]
