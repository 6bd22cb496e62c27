"""AWQ: `qweight` is [in, out] packed along the output; `qzeros` and `scales` have a row for each group."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import dask_weights as dw
from dask_weights_plugins.quantizations.words import check_module, in_whole_groups, per_group, words

# Kernels that all read the GEMM layout from disk.
_GEMM = ("gemm", "exllama", "ipex")


def read(config: Mapping[str, Any], tensors: Mapping[str, dw.StoredTensor]) -> dw.PackedWeight | None:
    if "qweight" not in tensors:
        return None
    layout = str(config.get("version") or config.get("format") or "gemm").lower()
    if layout not in _GEMM or config.get("backend") == "llm-awq":
        named = "llm-awq" if layout in _GEMM else layout
        raise dw.PlanError(f"AWQ in the {named!r:.40} layout loads whole or by pipeline")
    bits: Any = config.get("bits", config.get("w_bit"))
    group: Any = config.get("group_size", config.get("q_group_size"))
    check_module("AWQ", tensors, bits, group)
    if bits != 4:
        raise dw.PlanError(f"AWQ with {bits} bits loads whole or by pipeline")

    inputs, columns = tensors["qweight"].shape
    # The values within a word are interleaved, which a cut between words leaves alone.
    by_output = {"qweight": words(1, bits), "qzeros": words(1, bits), "scales": dw.Packing(1)}
    by_input = {"qweight": in_whole_groups(dw.Packing(0), group)}
    if group != -1:
        by_input |= {"scales": per_group(group), "qzeros": per_group(group)}
    elif tensors["scales"].shape[0] != 1:
        raise dw.PlanError(f"its scales have {tensors['scales'].shape[0]} rows, but group size -1 means one")
    return dw.PackedWeight(columns * 32 // bits, inputs, by_output, by_input)


@dw.hookimpl
def weights_quantizations() -> list[dw.Quantization]:
    return [dw.Quantization("awq", ["awq"], read, "AWQ: 4 bits in the GEMM layout, any group size")]
