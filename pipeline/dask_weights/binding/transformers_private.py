"""Between the names on disk and a transformers model's parameters, by transformers' own conversion mapping.

Of `into=` and `save`, only this module uses parts of transformers which it does not promise to keep.
"""

from __future__ import annotations

import copy
import json
import sys
from collections.abc import Mapping
from typing import Any

from dask_weights.binding.symbolic_tensor import SymbolicTensor
from dask_weights.binding.torch_private import without_fsdp
from dask_weights.errors import PlanError


def is_transformers_model(module: Any) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def declared_ties(model: Any) -> list[list[str]]:
    """Groups of names that the model means to be one tensor; `to_empty` and sharding often part them.

    The first of each is the one that transformers stores.
    """
    groups: dict[str, list[str]] = {}
    for follower, leader in (getattr(model, "all_tied_weights_keys", None) or {}).items():
        groups.setdefault(leader, [leader]).append(follower)
    return list(groups.values())


def rename(
    model: Any, stored: Mapping[str, SymbolicTensor], own: Mapping[str, Any]
) -> dict[str, SymbolicTensor]:
    """What each of the model's `own` names is made of. Stored tensors that it has no use for are left out."""
    try:
        from transformers import core_model_loading as core
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError:  # before version 5, modules were named as on disk
        return _by_prefix(model.base_model_prefix, stored, own)

    quantizer = getattr(model, "hf_quantizer", None)
    transforms = get_model_conversion_mapping(without_fsdp(model), hf_quantizer=quantizer)
    renamings = [entry for entry in transforms if isinstance(entry, core.WeightRenaming)]
    converters = [entry for entry in transforms if isinstance(entry, core.WeightConverter)]
    by_pattern = {pattern: entry for entry in converters for pattern in entry.source_patterns}

    made: dict[str, SymbolicTensor] = {}
    pending: dict[str, Any] = {}
    # The order decides which expert is which.
    for name in sorted(stored, key=core.dot_natural_key) if converters else stored:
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
        for name, symbolic in _convert(model, key, converter, own[key].shape).items():
            if name in own:
                _claim(made, name, symbolic)
    return made


def never_saved(model: Any) -> set[str]:
    """The names of tensors that the model computes when it is built."""
    return set(getattr(model, "_keys_to_ignore_on_save", None) or ())


def as_saved(model: Any, own: Mapping[str, SymbolicTensor]) -> dict[str, SymbolicTensor]:
    """The tensors that `save_pretrained` would write, each as boxes of the model's `own`."""
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:
        return dict(own)
    try:
        saved = revert_weight_conversion(without_fsdp(model), dict(own))  # type: ignore[arg-type]
        if not all(isinstance(value, SymbolicTensor) for value in saved.values()):
            raise TypeError("the result is computed")
    except (TypeError, AttributeError, ValueError, LookupError, RuntimeError) as error:
        raise PlanError(
            f"Cannot save this {model.config.model_type} model under the names on disk: transformers does "
            f"more than join, split and transpose to get them ({error}). Use its save_pretrained, and "
            "convert that folder."
        ) from error
    return saved  # type: ignore[return-value]


def saved_settings(model: Any) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The config and the other files that `save_pretrained` would write. The model is left as it is."""
    config = json.loads(model.config.to_json_string())
    config["architectures"] = [type(without_fsdp(model)).__name__]
    if floating := next((each.dtype for each in model.parameters() if each.is_floating_point()), None):
        config["torch_dtype" if "torch_dtype" in config else "dtype"] = str(floating).removeprefix("torch.")
    if not model.can_generate() or model.generation_config is None:
        return config, {}
    generation = copy.copy(model.generation_config)
    generation.compile_config = None
    return config, {"generation_config.json": generation.to_json_string().encode()}


def _convert(model: Any, key: str, converter: Any, shape: tuple[int, ...]) -> dict[str, SymbolicTensor]:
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
        if not all(isinstance(value, SymbolicTensor) for value in made.values()):
            raise TypeError("the result is computed")
    except (TypeError, AttributeError) as error:
        raise PlanError(
            f"{refusal}, which does more than join, split and transpose. Use from_pretrained instead."
        ) from error
    except (ValueError, LookupError, RuntimeError) as error:
        raise PlanError(f"{refusal}, but {error}. Check that the checkpoint is this model's.") from error
    return made


def _claim(made: dict[str, SymbolicTensor], key: str, symbolic: SymbolicTensor) -> None:
    if key in made:
        names = " and ".join(sorted(placed.name for placed in (*made[key].boxes[:1], *symbolic.boxes[:1])))
        raise PlanError(
            f"Cannot fill {key}: the checkpoint has both {names} for it. "
            "Pass into= a mapping by stored name to choose."
        )
    made[key] = symbolic


def _by_prefix(
    prefix: str, stored: Mapping[str, SymbolicTensor], own: Mapping[str, Any]
) -> dict[str, SymbolicTensor]:
    made: dict[str, SymbolicTensor] = {}
    for name, symbolic in stored.items():
        for key in (name, name.removeprefix(f"{prefix}."), f"{prefix}.{name}"):
            if key in own:
                _claim(made, key, symbolic)
                break
    return made
