"""MXFP4 as gpt-oss stores its experts: `blocks` is [out, groups, 16 bytes], and `scales` [out, groups]."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import dask_weights as dw

_GROUP = 32


def read(config: Mapping[str, Any], tensors: Mapping[str, dw.StoredTensor]) -> dw.PackedWeight | None:
    if "blocks" not in tensors:
        return None
    blocks, scales = tensors["blocks"].shape, tensors["scales"].shape if "scales" in tensors else ()
    if len(scales) != 2 or blocks != (*scales, _GROUP // 2):
        raise dw.PlanError(
            f"'mxfp4' has blocks of [out, groups, {_GROUP // 2}] and scales of [out, groups], "
            f"not {list(blocks)} and {list(scales)}"
        )
    outputs, groups = scales
    by_group = dw.Packing(1, _GROUP, 1, f"an 'mxfp4' group of {_GROUP} values")
    by_output, by_input = (dict.fromkeys(("blocks", "scales"), side) for side in (dw.Packing(0), by_group))
    return dw.PackedWeight(outputs, groups * _GROUP, by_output, by_input)


@dw.hookimpl
def weights_quantizations() -> list[dw.Quantization]:
    return [dw.Quantization("mxfp4", ["mxfp4"], read, "MXFP4 experts, in groups of 32 values")]
