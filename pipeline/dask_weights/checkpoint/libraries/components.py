"""Models made of several folders: a diffusers pipeline, or the modules of sentence-transformers.

Each such folder is a *component*. Its tensors and side files are named by their path, as `vae/conv.weight`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dask_weights.checkpoint import limits
from dask_weights.checkpoint.documents import parse_json
from dask_weights.checkpoint.folder import Folder
from dask_weights.checkpoint.index import Checkpoint, Fragment, StoredTensor, digest
from dask_weights.checkpoint.safetensors import open_safetensors
from dask_weights.checkpoint.side_files import (
    CONFIG,
    KNOWN,
    MODEL_INDEX,
    MODULES,
    listed_side_files,
    read_config,
    read_document,
)
from dask_weights.errors import CheckpointError

_ROUTER_CONFIG = "router_config.json"
_ROUTERS = (".Router", ".Asym")
_OLD_BERTS = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_MODULE_FILES = (
    *(MODULES, _ROUTER_CONFIG, "config_sentence_transformers.json"),
    *(f"sentence_{name}_config.json" for name in _OLD_BERTS),
)
_SIDE_SUFFIXES = (".json", ".jinja", ".model", ".py", ".txt")


def is_pipeline(folder: Folder) -> bool:
    return folder.file in (None, MODEL_INDEX) and bool(folder.existing([MODEL_INDEX]))


def open_pipeline(folder: Folder) -> Checkpoint:
    index = read_document(folder, MODEL_INDEX)
    paths = [key for key, value in index.items() if _is_component(key, value)]
    components = _open_all(folder, paths, MODEL_INDEX)
    notes = []
    for path, component in components.items():
        if CONFIG in component.side_files and not component.tensors:
            raise CheckpointError(
                f"{folder.label(path)} has a config and no safetensors or PyTorch files. Download or copy "
                "them, or name the folder of one component to read just that."
            )
        if folder.names is not None and not component.side_files and not component.tensors:
            notes.append(f"{MODEL_INDEX} lists the component {path!r}, which is not there.")
    configs = {path: dict(each.config) for path, each in components.items() if each.tensors}
    code = _code(folder) if isinstance(index.get("_class_name"), list) else []
    side_files = sorted({MODEL_INDEX, *listed_side_files(folder, {}), *code})
    config = {**index, "components": configs}
    root = Checkpoint(folder.location, "safetensors", {}, (), config, side_files, notes)
    return _together(root, components, folder)


def with_modules(root: Checkpoint | None, folder: Folder) -> Checkpoint | None:
    """`root`, the weights of the folder itself, and the modules that sentence-transformers runs with them."""
    kinds = _modules(folder) if folder.file is None and folder.existing([MODULES]) else {}
    # A folder that lacks its first module's weights is no model, whatever the later modules hold.
    if not kinds or (root is None and "" in kinds and not kinds[""].endswith(_ROUTERS)):
        return root
    if root is None:
        config = read_config(folder)
        root = Checkpoint(folder.location, "safetensors", {}, (), config, listed_side_files(folder, config))
    components = _open_all(folder, [path for path in kinds if path], MODULES)
    notes = [
        f"{MODULES} lists the module {path!r}, whose weights are not there."
        for path, component in components.items()
        if kinds[path].endswith((".Dense", ".Transformer")) and not component.tensors
    ]
    own = folder.existing(_MODULE_FILES)
    if not all(kind.startswith("sentence_transformers.") for kind in kinds.values()):
        own += _code(folder)
    root = replace(root, side_files=sorted({*root.side_files, *own}), notes=(*root.notes, *notes))
    return _together(root, components, folder)


def _is_component(key: str, value: Any) -> bool:
    """A library and a class. A component that the pipeline does without has nulls for both."""
    named = isinstance(value, list) and len(value) == 2 and all(isinstance(word, str) for word in value)
    return named and not key.startswith("_")


def _modules(folder: Folder) -> dict[str, str]:
    """Each module's class by its folder, with those behind a router. Empty for another program's file."""
    listed = parse_json(folder.storage.read(MODULES, limits.CONFIG_BYTES), folder.label(MODULES))
    pending, kinds = [], {}
    for module in listed if isinstance(listed, list) else ():
        match module:
            case {"path": str(path), "type": str(kind)}:
                pending.append((path.removeprefix("./").removeprefix(".").rstrip("/"), kind))
    for path, kind in pending:
        kinds[path] = kind
        limits.check_count(len(pending), limits.COMPONENTS, "modules", folder.label(MODULES))
        if kind.endswith(_ROUTERS):
            router = _inside(folder, path, MODULES) if path else folder
            for name in router.existing([_ROUTER_CONFIG, CONFIG])[:1]:
                routes = read_document(router, name).get("types")
                for inner, inner_kind in routes.items() if isinstance(routes, dict) else ():
                    pending.append((f"{path}/{inner}" if path else inner, str(inner_kind)))
    return kinds


def _inside(folder: Folder, path: str, listing: str) -> Folder:
    if not limits.is_side_path(limits.checked_path(path, folder.label(listing))):
        raise CheckpointError(f"{folder.label(listing)} names the folder {path!r}, which is a reserved name.")
    return folder.inside(path)


def _open_all(folder: Folder, paths: Sequence[str], listing: str) -> dict[str, Checkpoint]:
    limits.check_count(len(paths), limits.COMPONENTS, "components", folder.label(listing))
    components = folder.each(lambda path: _open(_inside(folder, path, listing)), paths)
    return dict(zip(paths, components, strict=True))


def _open(folder: Folder) -> Checkpoint:
    """A component, which may have no weights. Its paths are relative to its own folder."""
    from dask_weights.checkpoint.pytorch.reader import find_pytorch, open_pytorch

    component = open_safetensors(folder)
    if component is None and (chosen := find_pytorch(folder)):
        component = open_pytorch(folder, chosen)
    component = component or Checkpoint(folder.location, "safetensors", {}, ())
    if folder.names is None:
        files = folder.existing([*KNOWN, *_MODULE_FILES, "scheduler_config.json"])
    else:
        files = [name for name in folder.names if name.endswith(_SIDE_SUFFIXES) and ".index." not in name]
        files = [*filter(limits.is_side_file, files), *listed_side_files(folder, {})]
    return replace(component, side_files=sorted(set(files)))


def _code(folder: Folder) -> list[str]:
    """It is copied, never imported."""
    return [name for name in folder.names or () if name.endswith(".py") and limits.is_side_file(name)]


def _together(root: Checkpoint, components: dict[str, Checkpoint], folder: Folder) -> Checkpoint:
    tensors, objects = dict(root.tensors), list(root.objects)
    side_files, notes = list(root.side_files), list(root.notes)
    for path, component in components.items():
        for name, tensor in component.tensors.items():
            full = limits.checked_name(f"{path}/{name}", folder.label(path))
            if full in tensors:
                raise CheckpointError(f"{folder.label()} holds two tensors named {full!r}.")
            tensors[full] = _moved(tensor, full, len(objects))
        objects += [obj._replace(path=f"{path}/{obj.path}") for obj in component.objects]
        side_files += [f"{path}/{name}" for name in component.side_files]
        notes += [f"In {path}: {note}" for note in component.notes]
    limits.check_count(len(tensors), limits.TENSORS, "tensors", folder.label())
    parts = [each for each in (root, *components.values()) if each.tensors]
    fingerprints = "".join(each.fingerprint for each in parts)
    return replace(
        root,
        format=parts[0].format if parts else root.format,
        tensors=tensors,
        objects=objects,
        side_files=tuple(side_files),
        notes=tuple(notes),
        fingerprint=digest(fingerprints.encode()).hex() if len(parts) > 1 else fingerprints,
    )


def _moved(tensor: StoredTensor, name: str, first_object: int) -> StoredTensor:
    chunks = tensor.chunks
    if chunks is not None:
        chunks = chunks.copy()
        chunks["object"] += first_object
    fragments = tuple(Fragment(box, _moved(stored, name, first_object)) for box, stored in tensor.fragments)
    return replace(tensor, name=name, object=tensor.object + first_object, chunks=chunks, fragments=fragments)
