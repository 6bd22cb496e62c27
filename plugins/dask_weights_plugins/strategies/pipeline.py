"""Pipeline parallelism: each rank holds a contiguous range of whole layers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import dask_weights as dw


def pipeline(
    roles: Sequence[dw.Role], layout: dw.Layout, options: Mapping[str, Any], ranks: range
) -> Iterator[dw.TensorSlice]:
    stages = dw.split_stages(roles, layout, options["stages"])
    for rank in ranks:
        for role in stages[rank]:
            yield role.slice(rank)


@dw.hookimpl
def weights_strategies() -> list[dw.Strategy]:
    description = "Contiguous ranges of whole layers"
    return [
        dw.Strategy(
            "pipeline",
            ["pp"],
            pipeline,
            [dw.STAGES],
            automatic=True,
            description=description,
            takes_ranks=True,
        )
    ]
