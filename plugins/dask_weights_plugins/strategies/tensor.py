"""Tensor parallelism: each rank holds its share of the heads, the MLP and the vocabulary of every layer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import dask_weights as dw


def tensor(
    roles: Sequence[dw.Role], layout: dw.Layout, options: Mapping[str, Any], ranks: range
) -> Iterator[dw.TensorSlice]:
    pad_to = options["pad_vocab_to"]
    dw.check_cuts(roles, layout, pad_to)
    for role in roles:
        for rank in ranks:
            yield role.slice(rank, rank, layout.tp, pad_to=pad_to)


@dw.hookimpl
def weights_strategies() -> list[dw.Strategy]:
    description = "Every layer cut by heads, MLP width and vocabulary"
    return [
        dw.Strategy(
            "tensor",
            ["tp"],
            tensor,
            [dw.PAD_VOCAB],
            automatic=True,
            description=description,
            takes_ranks=True,
        )
    ]
