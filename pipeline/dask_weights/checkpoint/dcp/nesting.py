"""Which entries of a trainer's nested state dict are the model."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from dask_weights.checkpoint import limits
from dask_weights.checkpoint.dcp.metadata import Keys
from dask_weights.checkpoint.pytorch.views import WRAPPERS

# torchtitan, for one, saves these on the same level as the model's own tensors.
_TRAINER_STATE = {
    *("optim", "optimizer", "optimizers", "optim_state", "optimizer_state", "optimizer_state_dict"),
    *("dataloader", "lr_scheduler", "rng_state", "scaler", "scheduler", "train_state"),
}


def model_names(
    entries: Mapping[str, Keys], tensors: Collection[str], where: str
) -> tuple[dict[str, str], list[str]]:
    """The model's own name for each of its tensors, by saved name; and a note on what is left out."""
    kept = [name for name in tensors if _TRAINER_STATE.isdisjoint(entries[name][:-1])] or list(tensors)
    outer: Keys = ()
    while (key := _wrapper([entries[name][len(outer) :] for name in kept])) is not None:
        outer = (*outer, key)
        kept = [name for name in kept if entries[name][:-1][: len(outer)] == outer]
    names = {name: ".".join(entries[name][len(outer) :]) for name in kept}
    left = list(dict.fromkeys(_branch(keys, outer) for name, keys in entries.items() if name not in names))
    if outer:
        rest = f"; not {limits.brief(left)}" if left else ""
        return names, [f"Reading the {'.'.join(outer)!r} entry of {where}{rest}."]
    return names, [f"Left out {limits.brief(left)} of {where}, which are not weights."] if left else []


def _wrapper(level: list[Keys]) -> str | None:
    """The entry of this level that has the model in it, or None if this level is the model."""
    if any(len(keys) == 1 and "." in keys[0] for keys in level):
        return None
    mappings = {keys[0] for keys in level if len(keys) > 1}
    # PyTorch's recipes put everything under one more key, such as "app".
    alone = len(mappings) == 1 and any(len(keys) > 2 and keys[1] in WRAPPERS for keys in level)
    return next((key for key in (*WRAPPERS, *(mappings if alone else ())) if key in mappings), None)


def _branch(keys: Keys, outer: Keys) -> str:
    """An entry's name, as far as to the first key that leads away from `outer`."""
    shared = next((depth for depth, key in enumerate(outer) if keys[depth : depth + 1] != (key,)), len(outer))
    return ".".join(keys[: shared + 1])
