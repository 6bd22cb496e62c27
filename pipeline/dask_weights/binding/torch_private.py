"""The one module that uses private parts of torch. Whoever calls it has imported torch already."""

from __future__ import annotations

import sys
from typing import Any


def uncompiled(module: Any) -> Any:
    """The module that `torch.compile` wrapped, or else the module itself."""
    return module._modules.get("_orig_mod", module)


def uncompiled_name(name: str) -> str:
    """A `state_dict` key as it is without the compiled submodules' wrappers."""
    return name.replace("._orig_mod.", ".")


def is_wrapper(tensor: Any) -> bool:
    """Whether a tensor subclass keeps its values in other tensors, as quantised ones do."""
    return hasattr(tensor, "__tensor_flatten__")


def shard_blocks(placement: Any) -> int | None:
    """How many blocks of a dim a DTensor's placement cuts one by one. None if it is no known cut."""
    kinds = sys.modules["torch.distributed.tensor.placement_types"]
    # Exact types, since a subclass may lay its elements out in any way.
    if type(placement) is kinds._StridedShard:
        return int(placement.split_factor)
    return 1 if type(placement) is kinds.Shard else None


def reordered_dim(tensor: Any) -> int | None:
    """A dim of a DTensor that the mesh's axes cut in another order than from left to right, if any."""
    for entry in getattr(tensor._spec, "shard_order", None) or ():
        if list(entry.mesh_dims) != sorted(entry.mesh_dims):
            return entry.tensor_dim
    return None


def store_of(group: Any) -> Any:
    """The key-value store through which a process group's ranks met."""
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return sys.modules["torch.distributed.distributed_c10d"]._get_process_group_store(group)


def without_fsdp(module: Any) -> Any:
    """A twin of the module tree with the classes that it had before `fully_shard`.

    transformers finds conversions by class, and takes FSDP's subclasses for custom code that has none.
    """
    children = {
        name: None if child is None else without_fsdp(child) for name, child in module._modules.items()
    }
    original = type(module)
    if _is_of_fsdp(original):
        original = next(kind for kind in original.__mro__ if not _is_of_fsdp(kind))
    elif children == module._modules:
        return module
    twin: Any = object.__new__(original)
    vars(twin).update(vars(module), _modules=children)
    return twin


def _is_of_fsdp(kind: type) -> bool:
    return kind.__module__.startswith("torch.distributed.fsdp")
