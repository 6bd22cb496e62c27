"""MXFP4 as gpt-oss stores it. Only stacked experts are packed, and their family's rules keep each whole."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import dask_weights as dw


def read(config: Mapping[str, Any], tensors: Mapping[str, dw.StoredTensor]) -> dw.PackedWeight | None:
    # No linear module is packed, so attention can be cut while the experts are spread whole.
    return None


@dw.hookimpl
def weights_quantizations() -> list[dw.Quantization]:
    return [
        dw.Quantization("mxfp4", ["mxfp4"], read, "MXFP4 experts: whole, by pipeline or by whole experts")
    ]
