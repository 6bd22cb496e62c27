"""Vision towers that are a large part of their model. Their blocks are cut, and the rest stays whole."""

from __future__ import annotations

import dask_weights as dw
from dask_weights_plugins.architectures.components.decoder import within
from dask_weights_plugins.architectures.components.feed_forward import PROJECTIONS, two_layers


def cut_tower(blocks: str, heads: tuple[str, int], width: tuple[str, int]) -> dict[str, dw.Rule]:
    """`heads` and `width` are each a key of the `vision_config` and its default, as it may be left out."""

    def count(config: dw.Settings) -> int:
        return config.get("vision_config", {}).get(*heads)

    def size(config: dw.Settings) -> int:
        return config.get("vision_config", {}).get(*width) // count(config)

    units = dw.Units("vision heads", count, size)
    block = {
        "attn.qkv": dw.column(units, units, units),
        "self_attn.{q,k,v}_proj": dw.column(units),
        "{attn.proj,self_attn.out_proj}": dw.row(units),
        **within("mlp", PROJECTIONS | two_layers("fc1", "fc2")),
    }
    return within(blocks + ".*", block)
