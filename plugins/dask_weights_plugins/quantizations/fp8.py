"""FP8: a float8 `weight` of the usual shape, with one scale in all, one per output, or one per block.

DeepSeek-V4 stores its experts under this method too, as pairs of FP4 values in int8 with a scale per 32.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import dask_weights as dw
from dask_weights_plugins.quantizations.scales import FP4, UNPACKED, block_sizes, scaled_weight

_SCALES = ("weight_scale", "weight_scale_inv", "weight_zero_point", "scale", "qscale_weight")


def read(config: Mapping[str, Any], tensors: Mapping[str, dw.StoredTensor]) -> dw.PackedWeight | None:
    blocks = block_sizes(config)
    dtype = tensors["weight"].dtype if "weight" in tensors else ""
    if dtype.startswith("float8"):
        return scaled_weight(tensors, "weight", UNPACKED, _SCALES, blocks)
    if dtype == "int8":
        packed = scaled_weight(tensors, "weight", FP4, _SCALES, [(1, 32)])
        # Without those groups, nothing says that the bytes are FP4.
        return packed if len(packed.by_input) > 1 else None
    return None


@dw.hookimpl
def weights_quantizations() -> list[dw.Quantization]:
    return [
        dw.Quantization("fp8", ["fp8", "fbgemm_fp8"], read, "FP8 with scales per tensor, channel or block")
    ]
