"""Tables that the mixture-of-experts families share. This is no family, so it has no entry point."""

from __future__ import annotations

import dask_weights as dw


def gated_mlp(module: str, features: dw.Units) -> dict[str, dw.Rule]:
    """A shared expert, which is cut like any dense MLP."""
    return {module + ".{gate,up}_proj": dw.column(features), module + ".down_proj": dw.row(features)}


def routed(module: str, count: str, features: dw.Units) -> dict[str, dw.Rule]:
    """The router and its experts, stored one by one or stacked as transformers 5 holds them."""
    experts = module + ".experts."
    return {
        module + ".gate": dw.WHOLE,
        experts + "<expert>.{gate,up}_proj": dw.expert(count, dw.column(features)),
        experts + "<expert>.down_proj": dw.expert(count, dw.row(features)),
        # [experts, gate then up, hidden] and [experts, hidden, features]
        experts + "gate_up_proj": dw.stacked(count, dw.along(1, features, features)),
        experts + "down_proj": dw.stacked(count, dw.along(2, features)),
        experts + "{gate_up,down}_proj_{scale_inv,activation_scale}": dw.stacked(
            count, dw.uncut("stacked FP8 experts load whole, by pipeline or by whole experts (ep)")
        ),
    }
