"""NVIDIA's ModelOpt. A model may mix FP8 and NVFP4, so each module's dtypes say which it is."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import dask_weights as dw
from dask_weights_plugins.quantizations.scales import FP4, UNPACKED, block_sizes, scaled_weight

# The algorithms fix these, and hf_quant_config.json need not state them.
_FP8_BLOCKS = {(128, 128), (1, 32)}
_NVFP4_BLOCKS = {(1, 16), (1, 32)}


def read(config: Mapping[str, Any], tensors: Mapping[str, dw.StoredTensor]) -> dw.PackedWeight | None:
    weight, scale = (tensors[leaf].dtype if leaf in tensors else "" for leaf in ("weight", "weight_scale"))
    if weight.startswith("float8"):
        blocks = block_sizes(config, (config.get("config_groups") or {}).values()) | _FP8_BLOCKS
        packed = scaled_weight(tensors, "weight", UNPACKED, ["weight_scale", "weight_scale_inv"], blocks)
    elif weight == "uint8" and scale == "float8_e4m3fn":
        # Its INT4 weights are uint8 too, but are packed along the outputs and have wider scales.
        packed = scaled_weight(tensors, "weight", FP4, ["weight_scale"], _NVFP4_BLOCKS)
    else:
        return None
    return replace(packed, by_input={**packed.by_input, "pre_quant_scale": dw.Packing(0)})


@dw.hookimpl
def weights_quantizations() -> list[dw.Quantization]:
    return [dw.Quantization("modelopt", ["modelopt"], read, "ModelOpt: FP8, MXFP8 and NVFP4")]
