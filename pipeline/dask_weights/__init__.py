"""Put exactly each rank's slices of a model on its device, as a Dask graph."""

from __future__ import annotations

import importlib
from typing import Any

__version__ = "0.1.0"

# At once, as importing the module of that name would otherwise hide the function.
from dask_weights.convert import convert as convert

# Imported on first use: a process that loads one rank never pays for `distributed`.
_EXPORTS = {
    "errors": "WeightsError ConfigError StorageError NotFoundError SourceChangedError CheckpointError "
    "IntegrityError PlanError CapacityError PluginError DeviceError ClusterError NodeLostError "
    "ModelStateError",
    "config": "WeightLoadingConfig DistributedConfig ModelParallelStrategy",
    "hookspecs": "hookimpl",
    "storage.base": "Storage StoredObject",
    "checkpoint.index": "Checkpoint StoredTensor",
    "checkpoint.formats": "Format",
    "planning.slices": "Layout Part Slices TensorSlice",
    "planning.plan": "LoadDistributionPlan",
    "memory.shard": "Shard",
    "telemetry.statistics": "DistributedStats TensorParallelismStatistics",
    "cluster.model": "DistributedModel ModelHealth",
    "loader": "DistributedWeightLoader load plan",
    "rank": "load_rank",
    "iteration": "iter_weights",
    "resident": "attach resident_models telemetry_of unload",
    "exporting": "export",
    "verification": "verify",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    # Whatever else a strategy or a family needs is listed by `planning.authoring`.
    if name.startswith("_"):
        raise AttributeError(name)
    if name not in _HOMES and name[0].islower():
        try:
            return importlib.import_module(f"{__name__}.{name}")
        except ModuleNotFoundError:
            pass
    home = _HOMES.get(name, "planning.authoring")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
    return value
