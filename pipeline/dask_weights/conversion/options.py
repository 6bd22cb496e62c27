"""The keywords that `convert`, `export` and `verify` share with a load."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from dask_weights.config import DistributedConfig, WeightLoadingConfig, split_options
from dask_weights.errors import ConfigError


def loading_options(command: str, source: Any, options: Mapping[str, Any]) -> WeightLoadingConfig:
    for spec in fields(DistributedConfig):
        if spec.name in options:
            raise ConfigError(
                f"{command} takes no {spec.name!r}: it handles whole tensors, for every layout."
            )
    return split_options(source, options)[0]
