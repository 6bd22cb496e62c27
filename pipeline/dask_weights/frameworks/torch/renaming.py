"""From the names on disk to a transformers model's parameters, by transformers' own conversion mapping."""

from __future__ import annotations

import copy
import sys
from collections.abc import Mapping
from typing import Any

from dask_weights.errors import PlanError
from dask_weights.frameworks.torch.symbolic_tensor import Mosaic


def is_transformers_model(module: Any) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def declared_ties(model: Any) -> list[set[str]]:
    """Groups of names that the model means to be one tensor; `to_empty` and sharding often part them."""
    groups: dict[str, set[str]] = {}
    for follower, leader in (getattr(model, "all_tied_weights_keys", None) or {}).items():
        groups.setdefault(leader, {leader}).add(follower)
    return list(groups.values())


def rename(model: Any, stored: Mapping[str, Mosaic], own: Mapping[str, Any]) -> dict[str, Mosaic]:
    """What each of the model's `own` names is made of. Stored tensors that it has no use for are left out."""
    try:
        from transformers import core_model_loading as core
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError:  # before version 5, modules were named as on disk
        return _by_prefix(model.base_model_prefix, stored, own)

    quantizer = getattr(model, "hf_quantizer", None)
    transforms = get_model_conversion_mapping(_without_fsdp(model), hf_quantizer=quantizer)
    renamings = [entry for entry in transforms if isinstance(entry, core.WeightRenaming)]
    converters = [entry for entry in transforms if isinstance(entry, core.WeightConverter)]
    by_pattern = {pattern: entry for entry in converters for pattern in entry.source_patterns}

    made: dict[str, Mosaic] = {}
    pending: dict[str, Any] = {}
    # The order decides which expert is which.
    for name in sorted(stored, key=core.dot_natural_key):
        key, pattern = core.rename_source_key(name, renamings, converters, model.base_model_prefix, own)
        if key not in own and name in own:
            key, pattern = name, None
        if key not in own:
            continue
        if pattern is None:
            _claim(made, key, stored[name])
            continue
        if key not in pending:
            pending[key] = copy.deepcopy(by_pattern[pattern])
        pending[key].add_tensor(key, name, pattern, stored[name])
    for key, converter in pending.items():
        for name, mosaic in _convert(model, key, converter, own[key].shape).items():
            if name in own:
                _claim(made, name, mosaic)
    return made


def _convert(model: Any, key: str, converter: Any, shape: tuple[int, ...]) -> dict[str, Mosaic]:
    sources = sorted(converter.layer_targets[key])
    steps = ", ".join(type(step).__name__ for step in converter.operations)
    refusal = f"Cannot fill {key} in place: transformers makes it from {sources[0]} by {steps}"
    for step in converter.operations:
        if getattr(step, "check_dims", False) and shape[step.dim0] == shape[step.dim1] > 1:
            raise PlanError(
                f"{refusal}, going by the shape, and {list(shape)} does not tell which way it is stored. "
                "Pass into= a mapping by stored name, with transposed views where they are needed."
            )
    try:
        results = converter.convert(key, model=model, config=model.config)
        made = {name: value[0] if isinstance(value, list) else value for name, value in results.items()}
        if not all(isinstance(value, Mosaic) for value in made.values()):
            raise TypeError("the result is computed")
    except (TypeError, AttributeError) as error:
        raise PlanError(
            f"{refusal}, which does more than join, split and transpose. Use from_pretrained instead."
        ) from error
    except (ValueError, LookupError, RuntimeError) as error:
        raise PlanError(f"{refusal}, but {error}. Check that the checkpoint is this model's.") from error
    return made


def _claim(made: dict[str, Mosaic], key: str, mosaic: Mosaic) -> None:
    if key in made:
        names = " and ".join(tile.name for tile in (*made[key].tiles[:1], *mosaic.tiles[:1]))
        raise PlanError(
            f"Cannot fill {key}: the checkpoint has both {names} for it. "
            "Pass into= a mapping by stored name to choose."
        )
    made[key] = mosaic


def _by_prefix(prefix: str, stored: Mapping[str, Mosaic], own: Mapping[str, Any]) -> dict[str, Mosaic]:
    made: dict[str, Mosaic] = {}
    for name, mosaic in stored.items():
        for key in (name, name.removeprefix(f"{prefix}."), f"{prefix}.{name}"):
            if key in own:
                _claim(made, key, mosaic)
                break
    return made


def _without_fsdp(module: Any) -> Any:
    """A twin of the module tree with the classes that it had before `fully_shard`.

    transformers finds conversions by class, and takes FSDP's subclasses for custom code that has none.
    """
    original = next(
        kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch.distributed.fsdp")
    )
    twin: Any = object.__new__(original)
    vars(twin).update(vars(module))
    children = module._modules.items()
    vars(twin)["_modules"] = {
        name: None if child is None else _without_fsdp(child) for name, child in children
    }
    return twin
