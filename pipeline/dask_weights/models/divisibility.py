"""Which sizes a model can be cut to, and the refusal of the others."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from dask_weights.dtypes import CASTABLE
from dask_weights.errors import PlanError
from dask_weights.models.roles import Role
from dask_weights.models.slices import Layout

# Valid sizes are listed up to here. Larger ones work if they divide.
LARGEST_LISTED = 128


def expert_ways(tp: int, ep: int) -> int:
    """How many ranks cut each routed expert among them."""
    return max(1, tp // ep)


def valid_tp(
    roles: Iterable[Role], ep: int = 1, pad_to: int | None = None, most: int = LARGEST_LISTED
) -> list[int]:
    kinds = _kinds(roles)
    return [
        tp
        for tp in range(1, most + 1)
        if (tp % ep == 0 or ep % tp == 0) and not any(_obstacle(role, tp, ep, pad_to) for role in kinds)
    ]


def check_cuts(roles: Sequence[Role], layout: Layout, pad_to: int | None = None) -> None:
    """Refuse a `tp` or `ep` that does not divide the model, listing the sizes that do."""
    if layout.ep > 1:
        _check_experts(roles, layout.ep)
    if pad_to and not any(role.cut and role.cut.vocabulary for role in roles):
        cause = next((role.refusal for role in roles if role.refusal), "no rule names an embedding or a head")
        raise PlanError(f"Cannot pad the vocabulary: {cause}.")
    if layout.tp == 1:
        return
    kinds = _kinds(roles)
    blocked = [role for role in kinds if _obstacle(role, layout.tp, layout.ep, pad_to)]
    if not blocked:
        return
    role = min(blocked, key=_telling)
    sizes = ", ".join(map(str, valid_tp(kinds, layout.ep, pad_to)))
    raise PlanError(
        f"Cannot cut {role.name} {_ways(role, layout.tp, layout.ep)} ways: "
        f"{_obstacle(role, layout.tp, layout.ep, pad_to)}.\n"
        f"Valid tp for this model{f' with ep={layout.ep}' if layout.ep > 1 else ''}: {sizes}."
    )


def _check_experts(roles: Sequence[Role], ep: int) -> None:
    if stray := next((role for role in roles if not role.understood), None):
        raise PlanError(
            f"Cannot place {stray.name} with ep={ep}: {stray.refusal}.\nValid ep for this model: 1."
        )
    counts = {role.experts: role for role in reversed(roles) if role.experts}
    if not counts:
        raise PlanError(
            f"Cannot spread experts over ep={ep}: this model has no routed experts that a family's rules "
            "or a tp_plan name.\nValid ep for this model: 1."
        )
    common = math.gcd(*counts)
    for count, role in counts.items():
        if count % ep:
            sizes = ", ".join(str(size) for size in range(1, min(common, 4096) + 1) if common % size == 0)
            raise PlanError(
                f"Cannot spread the experts of {role.name} {ep} ways: there are {count}.\n"
                f"Valid ep for this model: {sizes}."
            )


def _kinds(roles: Iterable[Role]) -> list[Role]:
    """One role for each distinct cut: the first, and a weight rather than its bias."""
    kinds: dict[object, Role] = {}
    for role in roles:
        if role.cut or role.refusal:
            kinds.setdefault((role.cut, role.refusal, role.experts, role.dtype, len(role.shape)), role)
    return list(kinds.values())


def _ways(role: Role, tp: int, ep: int) -> int:
    return expert_ways(tp, ep) if role.experts else tp


def _obstacle(role: Role, tp: int, ep: int, pad_to: int | None) -> str | None:
    return role.obstacle(_ways(role, tp, ep), pad_to)


def _telling(role: Role) -> tuple[int, ...]:
    """Sorts first the tensor that explains a refusal best: a projection into heads, not its followers."""
    if role.cut is None:
        return (0, len(role.shape) < 2, role.dtype in CASTABLE, role.layer is None)
    block = role.cut.blocks[0]
    return (1, block.size == block.units, not role.name.endswith("weight"), block.repeat, role.cut.dim)
