"""Conformance checks for plugins. The built-in strategies and families pass the same ones.

Each check raises a WeightsError that says what is wrong. None needs a cluster, a file or pytest.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dask_weights import plugins
from dask_weights.boxes import extent, selection
from dask_weights.checkpoint.index import Checkpoint, StoredTensor
from dask_weights.dtypes import dtype_name
from dask_weights.errors import PlanError, PluginError
from dask_weights.models.cuts import Block, Cut
from dask_weights.models.roles import Role
from dask_weights.models.slices import Layout, TensorSlice
from dask_weights.planning.assignment import run_strategy
from dask_weights.planning.strategy import Strategy
from dask_weights.storage.base import Location

__all__ = ["check_architecture", "check_strategy", "checkpoint_of", "sample_roles", "take"]


def check_strategy(
    strategy: Strategy | str,
    options: Mapping[str, Any] | None = None,
    layouts: Iterable[Layout] | None = None,
) -> list[Layout]:
    """Run a strategy on an awkward small model, and return the layouts that it accepted.

    For each layout it must either refuse with PlanError, or place every element within bounds and give
    the same slices when asked again, or for one rank alone. It must accept at least one layout of several
    ranks.
    """
    if isinstance(strategy, str):
        catalog = plugins.catalog()
        if strategy not in catalog.strategies:
            raise PluginError(catalog.with_problems(f"No installed plugin offers the strategy {strategy!r}."))
        strategy = catalog.strategies[strategy]
    assert isinstance(strategy, Strategy)
    roles = {role.name: role for role in sample_roles()}
    accepted = []
    for layout in _layouts(strategy.axes) if layouts is None else layouts:
        try:
            slices = run_strategy(strategy, roles, layout, options or {})
        except PlanError:
            continue
        except PluginError as error:
            raise PluginError(f"{error} This was with {layout}.") from error
        if slices != run_strategy(strategy, roles, layout, options or {}):
            raise PluginError(f"Strategy {strategy.name!r} gave other slices when asked again with {layout}.")
        for rank in range(layout.group_size) if strategy.takes_ranks else ():
            if slices[rank] != run_strategy(strategy, roles, layout, options or {}, only=rank)[rank]:
                raise PluginError(
                    f"Strategy {strategy.name!r} gave rank {rank} other slices when asked for it alone "
                    f"with {layout}."
                )
        accepted.append(layout)
    if not any(layout.group_size > 1 for layout in accepted):
        raise PluginError(f"Strategy {strategy.name!r} refused every layout of more than one rank.")
    return accepted


def check_architecture(family: str, tensors: Mapping[str, Any], config: Mapping[str, Any]) -> list[int]:
    """Check that a family has a fitting rule for each tensor of a model, and return the valid `tp` sizes.

    `tensors` maps stored names to anything with a shape and a dtype. Whether a cut computes the right
    thing is for the family's own test to show, with `take`.
    """
    catalog = plugins.catalog()
    description = catalog.describe(checkpoint_of(tensors, config))
    if description.family != family:
        raise PluginError(
            catalog.with_problems(f"The model was taken for {description.family!r}, not {family!r}.")
        )
    faults = [f"{role.name}: {role.refusal}." for role in description.roles.values() if role.refusal]
    if faults or description.notes:
        raise PluginError(
            "\n".join([f"Family {family!r} does not fit the model.", *faults[:20], *description.notes])
        )
    return description.valid_tp


def checkpoint_of(tensors: Mapping[str, Any], config: Mapping[str, Any] | None = None) -> Checkpoint:
    """A checkpoint to plan with, which has no bytes. Only each value's shape and dtype are used."""
    stored = {name: StoredTensor(name, dtype_name(t.dtype), tuple(t.shape)) for name, t in tensors.items()}
    return Checkpoint(Location("", "(in memory)"), "memory", stored, (), config or {})


def take(array: np.ndarray, piece: TensorSlice) -> np.ndarray:
    """What a rank holds of a whole array, by plain indexing and with no cast."""
    result = np.zeros(piece.shape, array.dtype)
    for box, offset in piece.parts:
        target = tuple((at, at + size) for at, size in zip(offset, extent(box), strict=True))
        result[selection(target)] = array[selection(box)]
    return result


def sample_roles() -> list[Role]:
    """Four layers with what trips strategies: fused blocks, experts, a tie, odd sizes, a scalar, nothing."""
    heads, kv_heads = Block(32, 8, "attention heads"), Block(8, 2, "KV heads", repeat=True)
    width = Block(16, 16, "intermediate features")
    vocabulary = Cut(0, (Block(101, 101, "tokens"),), vocabulary=True)
    roles = [Role("embedding", "bfloat16", (101, 32), None, (0, 3), vocabulary)]
    for layer in range(4):
        tensors: dict[str, tuple[tuple[int, ...], dict[str, Any]]] = {
            "qkv": ((48, 32), {"cut": Cut(0, (heads, kv_heads, kv_heads))}),
            "out": ((32, 32), {"cut": Cut(1, (heads,))}),
            "out_bias": ((32,), {"add_after_reduce": True}),
            "stacked": ((8, 32, 32), {"cut": Cut(2, (width, width)), "experts": 8}),
            **{
                f"expert.{n}": ((32, 16), {"cut": Cut(1, (width,)), "experts": 8, "expert": n})
                for n in range(8)
            },
            "short": ((3,), {}),
            "scalar": ((), {}),
            "empty": ((0, 4), {}),
        }
        for name, (shape, fields) in tensors.items():
            roles.append(Role(f"layers.{layer}.{name}", "float32", shape, layer, (layer,), **fields))
    return [*roles, Role("norm", "float32", (32,), None, (3,))]


def _layouts(axes: Sequence[str]) -> Iterable[Layout]:
    for sizes in itertools.product((1, 2, 3, 4), repeat=len(axes)):
        tp, pp, ep = (dict(zip(axes, sizes, strict=True)).get(axis, 1) for axis in ("tp", "pp", "ep"))
        if tp % ep == 0 or ep % tp == 0:
            yield Layout(tp=tp, pp=pp, ep=ep, dp=2 * max(1, ep // tp))
