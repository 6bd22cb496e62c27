"""Tell a source's format and open it as a chunk index."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace

from dask_weights.checkpoint.file_sets import named_set
from dask_weights.checkpoint.folder import Folder
from dask_weights.checkpoint.index import Checkpoint
from dask_weights.checkpoint.refusals import refuse_known
from dask_weights.checkpoint.safetensors import open_safetensors, open_set
from dask_weights.checkpoint.side_files import probed_side_files
from dask_weights.checkpoint.store.reader import open_store
from dask_weights.config import WeightLoadingConfig
from dask_weights.errors import CheckpointError, NotFoundError, PluginError, WeightsError
from dask_weights.storage.secrets import redact


@dataclass(frozen=True)
class Format:
    """A way to store tensors. `open(folder)` gives their index, or None for a source of another format.

    It runs on the client only: the index is plain data, so workers need no plugin.
    """

    name: str
    open: Callable[[Folder], Checkpoint | None]
    description: str = ""


def open_checkpoint(loading: WeightLoadingConfig, *, converting: bool = False) -> Checkpoint:
    """`converting` admits PyTorch files too, and finds the side files even where nothing can be listed."""
    return open_folder(Folder(loading), converting=converting)


def open_folder(folder: Folder, *, converting: bool = False) -> Checkpoint:
    checkpoint = (
        open_store(folder)
        or open_safetensors(folder)
        or _open_zarr(folder)
        or _open_by_plugin(folder)
        or _open_pytorch(folder, converting)
        or _open_unnamed(folder)
    )
    if not checkpoint.tensors:
        raise CheckpointError(f"{folder.label()} holds no tensors.")
    if converting and checkpoint.format != "store" and folder.names is None:
        return replace(checkpoint, side_files=sorted({*checkpoint.side_files, *probed_side_files(folder)}))
    return checkpoint


# The readers below are imported on first use, which the load of a store or of safetensors never reaches.
def _open_zarr(folder: Folder) -> Checkpoint | None:
    from dask_weights.checkpoint.zarr.reader import open_zarr

    return open_zarr(folder)


def _open_by_plugin(folder: Folder) -> Checkpoint | None:
    from dask_weights import plugins
    from dask_weights.checkpoint.validation import checked_index

    for name, offered in plugins.formats().items():
        try:
            checkpoint = offered.open(folder)
        except WeightsError:
            raise
        except Exception as error:
            reason = redact(f"{type(error).__name__}: {error}")
            raise PluginError(f"The format plugin {name!r} failed on {folder.label()}: {reason}") from error
        if checkpoint is not None:
            return checked_index(checkpoint, name, folder)
    return None


def _open_pytorch(folder: Folder, converting: bool) -> Checkpoint | None:
    from dask_weights.checkpoint.pytorch.reader import find_pytorch, open_pytorch

    chosen = find_pytorch(folder)
    if chosen is None:
        return None
    if converting:
        return open_pytorch(folder, chosen)
    raise CheckpointError(
        f"{folder.label(chosen.title)} is a pickled PyTorch checkpoint, which is read only to convert it. "
        f"Run `dask-weights convert {shlex.quote(folder.label())} model.zarr`, then use model.zarr."
    )


def _open_unnamed(folder: Folder) -> Checkpoint:
    """A file of any name may be safetensors, as the hub's cached blobs are."""
    refuse_known(folder)
    if folder.file is not None:
        return open_set(folder, named_set(folder, folder.file))
    if folder.missing:
        raise NotFoundError(f"{folder.label()} does not exist. Check the path or URL.{_hub_hint(folder)}")
    inner = sorted(name for name in folder.names or () if name.endswith("/") and not name.startswith("."))
    hints = [
        f"Found no checkpoint in {folder.label()}: no store, safetensors, zarr or PyTorch files.",
        "It cannot be listed, so only the usual names were tried; name the file." * (folder.names is None),
        f"If it is in a folder there, such as {inner[0]!r}, name that folder." if inner else "",
        f"Access may have been denied: {folder.denial}" if folder.denial else "",
    ]
    raise CheckpointError(" ".join(filter(None, hints)))


def _hub_hint(folder: Folder) -> str:
    source = str(folder.loading.source)
    like_a_repository = source.count("/") == 1 and source[0].isalnum() and source[-1] != "/"
    return f" For a model on the Hugging Face hub, write hf://{source}." if like_a_repository else ""
