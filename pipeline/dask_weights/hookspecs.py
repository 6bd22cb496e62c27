"""The hooks that a plugin may implement. They run on the client; workers need no plugin."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from dask_weights.checkpoint.formats import Format
    from dask_weights.models.architecture import Architecture
    from dask_weights.models.quantization import Quantization
    from dask_weights.planning.strategy import Strategy

GROUP = "dask_weights"

hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)


@hookspec
def weights_strategies() -> Iterable[Strategy]:
    """Ways to share tensors out among ranks."""
    return ()


@hookspec
def weights_architectures() -> Iterable[Architecture]:
    """Model families: what each stored tensor is, and how it may be cut."""
    return ()


@hookspec
def weights_quantizations() -> Iterable[Quantization]:
    """Quantisation schemes: how a packed weight and its scales follow a cut."""
    return ()


@hookspec
def weights_formats() -> Iterable[Format]:
    """Checkpoint formats: where the bytes of each tensor are."""
    return ()
