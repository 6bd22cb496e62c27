"""GPTQ: `qweight` is [in, out] packed along the input; `qzeros` and `scales` have a row for each group."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import dask_weights as dw
from dask_weights_plugins.quantizations.words import check_module, in_whole_groups, per_group, words


def read(config: Mapping[str, Any], tensors: Mapping[str, dw.StoredTensor]) -> dw.PackedWeight | None:
    if "qweight" not in tensors:
        return None
    layout = (
        "marlin"
        if config.get("is_marlin_format")
        else config.get("checkpoint_format") or config.get("format")
    )
    if layout not in (None, "gptq", "gptq_v2"):
        raise dw.PlanError(f"GPTQ in the {layout!r:.40} format loads whole or by pipeline")
    bits: Any = config.get("bits")
    group: Any = config.get("group_size")
    check_module("GPTQ", tensors, bits, group)
    overrides = [override for override in (config.get("dynamic") or {}).values() if override]
    if any("bits" in override or "group_size" in override for override in overrides):
        bits, group = _from_shapes(tensors)
        check_module("GPTQ", tensors, bits, group)
    # Whole scales are right for any g_idx, so they are kept wherever the config leaves a doubt.
    act_order = config.get("desc_act", "g_idx" in tensors) or any(o.get("desc_act") for o in overrides)

    rows, outputs = tensors["qweight"].shape
    by_output = {"qweight": dw.Packing(1), "scales": dw.Packing(1), "qzeros": words(1, bits)}
    by_input = {"qweight": in_whole_groups(words(0, bits), group), "g_idx": dw.Packing(0)}
    # With act-order a rank's inputs belong to any group, and with one group all ranks need it.
    if group != -1 and not act_order:
        by_input |= {"scales": per_group(group), "qzeros": per_group(group)}
    inputs = rows * 32 // bits
    if tensors["scales"].shape[0] != (1 if group == -1 else per_group(group).length(inputs)):
        raise dw.PlanError(
            f"its scales have {tensors['scales'].shape[0]} rows, which does not suit {inputs} inputs "
            f"of {bits} bits with group size {group}"
        )
    return dw.PackedWeight(outputs, inputs, by_output, by_input)


def _from_shapes(tensors: Mapping[str, dw.StoredTensor]) -> tuple[int, int]:
    """Bits and group size where the config varies them by module: the zeros are packed, the scales not."""
    groups, outputs = tensors["scales"].shape
    bits = tensors["qzeros"].shape[1] * 32 // outputs
    inputs = tensors["qweight"].shape[0] * 32 // bits
    group = inputs // groups
    if groups > 1 and (inputs % groups or group & (group - 1)):
        raise dw.PlanError("its group size varies by module and does not follow from its shapes")
    return bits, -1 if groups == 1 else group


@dw.hookimpl
def weights_quantizations() -> list[dw.Quantization]:
    return [dw.Quantization("gptq", ["gptq"], read, "GPTQ: 2, 3, 4 or 8 bits, any group size, act-order")]
