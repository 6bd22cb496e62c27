"""The tensors that a described pickle holds, each a strided view of a storage."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from dask_weights.boxes import Shape
from dask_weights.checkpoint import limits
from dask_weights.checkpoint.pytorch.pickles import Call, PastLimitError, Persistent, is_plain_key
from dask_weights.dtypes import ITEMSIZE
from dask_weights.errors import CheckpointError

_STORAGE_DTYPES = {
    "torch.BFloat16Storage": "bfloat16",
    "torch.BoolStorage": "bool",
    "torch.ByteStorage": "uint8",
    "torch.CharStorage": "int8",
    "torch.ComplexDoubleStorage": "complex128",
    "torch.ComplexFloatStorage": "complex64",
    "torch.DoubleStorage": "float64",
    "torch.FloatStorage": "float32",
    "torch.HalfStorage": "float16",
    "torch.IntStorage": "int32",
    "torch.LongStorage": "int64",
    "torch.ShortStorage": "int16",
    "torch.storage.UntypedStorage": "uint8",
}
_REBUILD = "torch._utils._rebuild_"
_TENSORS = (f"{_REBUILD}tensor", f"{_REBUILD}tensor_v2", f"{_REBUILD}tensor_v3")
_PARAMETERS = (f"{_REBUILD}parameter", f"{_REBUILD}parameter_with_state")
_WITH_TYPE = "torch._tensor._rebuild_from_type_v2"
# Where trainers put the weights, beside the optimiser's state and their own.
WRAPPERS = ("state_dict", "model_state_dict", "model", "module", "model_state", "net", "weights", "params")
_SPARE_ENTRIES = 10_000


class View(NamedTuple):
    """`offset` and `strides` count elements."""

    storage: str
    dtype: str
    offset: int
    shape: Shape
    strides: Shape


def find_views(root: Any, pickle_bytes: int, where: str) -> tuple[dict[str, View], list[str]]:
    """The state dict's tensors by name, and notes on what was left out."""
    state, notes = _state_dict(root, where)
    views: dict[str, View] = {}
    plain = []
    for name, value in _leaves(state, pickle_bytes, where):
        if not isinstance(value, Call | Persistent):
            plain.append(name)
        elif name in views:
            raise CheckpointError(f"{where} holds two tensors that would both be named {name!r}.")
        else:
            views[name] = view_of(value, name, where)
    if plain:
        notes.append(f"Left out {limits.brief(plain)} of {where}, which are not tensors.")
    return views, notes


def storage_size(reference: Persistent) -> tuple[str, str, int]:
    """A storage's key, dtype and number of elements."""
    match reference.key:
        case ("storage", Call(name=kind), str(key), _, int(count)) | (
            "storage",
            Call(name=kind),
            str(key),
            _,
            int(count),
            None,
        ) if kind.replace(".cuda", "") in _STORAGE_DTYPES and limits.is_size(count) and is_plain_key(key):
            return key, _STORAGE_DTYPES[kind.replace(".cuda", "")], count
    raise ValueError("it refers to a storage of a kind that is not supported")


def _state_dict(root: Any, where: str) -> tuple[dict[Any, Any], list[str]]:
    notes: list[str] = []
    for _ in range(limits.NESTING):
        state = _as_mapping(root)
        if state is None:
            found = (
                f"a pickled {limits.brief(root.name)}"
                if isinstance(root, Call)
                else f"a {type(root).__name__}"
            )
            raise CheckpointError(
                f"{where} holds {found}, not a state dict, and code in a checkpoint is never run. "
                "Save the weights with torch.save(model.state_dict(), path)."
            )
        key = next((key for key in WRAPPERS if _as_mapping(state.get(key))), None)
        # Tensors with dotted names beside it show that this level is the state dict after all.
        if key is None or any(
            isinstance(k, str) and "." in k and isinstance(v, Call) for k, v in state.items()
        ):
            return state, notes
        left = [other for other in state if other != key and isinstance(other, str)]
        notes.append(
            f"Reading the {key!r} entry of {where}" + f"; not {limits.brief(left)}" * bool(left) + "."
        )
        root = state[key]
    raise CheckpointError(f"{where} is nested past the limit of {limits.NESTING} levels.")


def _as_mapping(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Call):
        return value.items or None  # a subclass of dict
    return value if isinstance(value, dict) else None


def _leaves(state: dict[Any, Any], pickle_bytes: int, where: str) -> Iterator[tuple[str, Any]]:
    """Nested mappings and lists are flattened, their keys joined with dots as torch's modules do."""
    # A pickle can hold one container in many places. It may not unfold into far more than its own size.
    entries = min(limits.TENSORS, _SPARE_ENTRIES + pickle_bytes // 2)
    characters = min(2 * limits.HEADER_BYTES, 100 * _SPARE_ENTRIES + 16 * pickle_bytes)
    pending: list[tuple[str, Any, int]] = [("", state, 0)]
    while pending:
        name, value, depth = pending.pop()
        children = dict(enumerate(value)) if isinstance(value, list | tuple) else _as_mapping(value)
        if children is None:
            yield limits.checked_name(name, where), value
            continue
        if depth >= limits.NESTING:
            raise CheckpointError(f"{where} is nested past the limit of {limits.NESTING} levels.")
        for key, child in reversed(children.items()):
            if not is_plain_key(key):
                raise CheckpointError(
                    f"{where} has a key under {limits.brief(name)} that is not text, or is past the limit of "
                    f"{limits.NAME_LENGTH} characters."
                )
            path = f"{name}.{key}" if depth else str(key)
            entries, characters = entries - 1, characters - len(path)
            if entries < 0 or characters < 0:
                raise PastLimitError(f"its pickle of {pickle_bytes:,} bytes unfolds into too many entries")
            pending.append((path, child, depth + 1))


def view_of(value: Any, name: str, where: str) -> View:
    match value:
        case Call(name=kind, args=(inner, *_)) if kind in _PARAMETERS:
            value = inner
    match value:
        case Call(name=kind, args=(Call() as build, Call(name="torch.Tensor"), tuple(args), _)) if (
            kind == _WITH_TYPE
        ):
            value = Call(build.name, args)
    match value:
        case Call(name=kind, args=(Persistent() as storage, int(offset), shape, strides, *_) as args) if (
            kind in _TENSORS
        ):
            key, dtype, _ = storage_size(storage)
            flags = list(args[6:8])
        case _:
            kind = value.name if isinstance(value, Call) else "storage"
            raise CheckpointError(
                f"{where}: {name!r} is a pickled {limits.brief(kind)}, not a plain dense tensor, and code in "
                "a checkpoint is never run. Save a state dict of plain tensors."
            )
    if kind.endswith("v3"):
        dtype = flags.pop(0).name.removeprefix("torch.") if flags and isinstance(flags[0], Call) else "?"
    if dtype not in ITEMSIZE:
        raise CheckpointError(f"{where}: tensor {name!r} has the unsupported dtype {limits.brief(dtype)}.")
    if flags and isinstance(flags[0], dict) and (flags[0].get("neg") or flags[0].get("conj")):
        raise CheckpointError(
            f"{where}: tensor {name!r} is a lazily negated or conjugated view. "
            "Call resolve_neg() and resolve_conj() on it before saving."
        )
    shape = limits.checked_shape(shape, name, where)
    valid = isinstance(strides, tuple) and len(strides) == len(shape) and all(map(limits.is_size, strides))
    if not valid or not limits.is_size(offset):
        raise CheckpointError(f"{where} is damaged: tensor {name!r} has invalid strides.")
    return View(key, dtype, offset, shape, strides)
