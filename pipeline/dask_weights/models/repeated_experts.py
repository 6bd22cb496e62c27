"""Describing only the first of a layer's experts where the others are stored just like it.

A large mixture has tens of thousands of tensors, and nearly all repeat those of an expert 0.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import repeat

from dask_weights.checkpoint.index import StoredTensor
from dask_weights.models.patterns import is_number
from dask_weights.models.roles import Role

_EXPERTS = ".experts."


def repeated_experts(tensors: Mapping[str, StoredTensor]) -> dict[str, tuple[str, int]]:
    """For each tensor of an expert that is stored like expert 0: that expert's tensor, and its own number."""
    experts: dict[tuple[str, str], list[str]] = defaultdict(list)
    forms: dict[tuple[str, str], list[object]] = defaultdict(list)
    for name, tensor in tensors.items():
        module, _, rest = name.partition(_EXPERTS)
        if rest:
            number, _, rest = rest.partition(".")
            experts[module, number].append(name)
            forms[module, number] += (rest, tensor.dtype, tensor.shape)
    repeats: dict[str, tuple[str, int]] = {}
    for (module, number), names in experts.items():
        if number != "0" and is_number(number) and forms[module, number] == forms.get((module, "0")):
            firsts = zip(experts[module, "0"], repeat(int(number)))
            repeats.update(zip(names, firsts, strict=True))
    return repeats


def with_repeats(
    names: Iterable[str], roles: Mapping[str, Role], repeats: Mapping[str, tuple[str, int]]
) -> dict[str, Role] | None:
    """The roles of all `names`; None if the family does not take the repeats for routed experts."""
    every = {}
    for name in names:
        if name not in repeats:
            every[name] = roles[name]
            continue
        first, number = repeats[name]
        r = roles[first]
        if r.expert != 0 or number >= r.experts:
            return None
        # `replace` would take four times as long.
        every[name] = Role(
            name,
            r.dtype,
            r.shape,
            r.layer,
            r.needed_by,
            r.cut,
            r.add_after_reduce,
            r.refusal,
            r.experts,
            r.understood,
            number,
        )
    return every
