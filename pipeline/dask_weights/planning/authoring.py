"""What the author of a strategy, a family or a quantisation scheme needs. Each is also `dw.<name>`."""

from dask_weights.models.architecture import Architecture, Stack
from dask_weights.models.cuts import Block, Cut, Packing
from dask_weights.models.divisibility import check_cuts, expert_ways
from dask_weights.models.quantization import PackedWeight, Quantization
from dask_weights.models.roles import Role
from dask_weights.models.rules import (
    AFTER_REDUCE,
    EMBEDDING,
    HEAD,
    WHOLE,
    Rule,
    Settings,
    Units,
    along,
    column,
    expert,
    row,
    stacked,
    uncut,
    vocabulary,
)
from dask_weights.planning.stages import split_stages
from dask_weights.planning.strategy import PAD_VOCAB, STAGES, Option, Strategy

__all__ = [
    "AFTER_REDUCE",
    "EMBEDDING",
    "HEAD",
    "PAD_VOCAB",
    "STAGES",
    "WHOLE",
    "Architecture",
    "Block",
    "Cut",
    "Option",
    "PackedWeight",
    "Packing",
    "Quantization",
    "Role",
    "Rule",
    "Settings",
    "Stack",
    "Strategy",
    "Units",
    "along",
    "check_cuts",
    "column",
    "expert",
    "expert_ways",
    "row",
    "split_stages",
    "stacked",
    "uncut",
    "vocabulary",
]
