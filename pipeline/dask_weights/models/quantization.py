"""What a quantisation plugin tells the core, and how quantised tensors are recognised."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dask_weights.checkpoint.index import StoredTensor
from dask_weights.dtypes import CASTABLE
from dask_weights.models.cuts import Packing


@dataclass(frozen=True)
class PackedWeight:
    """A quantised linear module of `outputs` by `inputs` features.

    `by_output` and `by_input` say how each tensor, by its last name, follows a cut of that side. One that
    is absent from a side stays whole under that cut. `whole` lists those that follow neither.
    """

    outputs: int
    inputs: int
    by_output: Mapping[str, Packing]
    by_input: Mapping[str, Packing]
    whole: Sequence[str] = field(default_factory=tuple)

    def knows(self, leaf: str) -> bool:
        return leaf in self.by_output or leaf in self.by_input or leaf in self.whole


@dataclass(frozen=True)
class Quantization:
    """A scheme, chosen by `quant_method` in the config's `quantization_config`.

    `read(quantization_config, tensors)` gets one module's tensors by their last names. It returns None if
    the module is not quantised, and raises PlanError with the reason if it cannot be cut.
    """

    name: str
    methods: Sequence[str]
    read: Callable[[Mapping[str, Any], Mapping[str, StoredTensor]], PackedWeight | None]
    description: str = ""


def quantization_config(config: Mapping[str, Any]) -> Mapping[str, Any] | None:
    for holder in (config, config.get("text_config")):
        for key in ("quantization_config", "compression_config", "quantization"):
            if isinstance(holder, Mapping) and holder.get(key):
                return holder[key] if isinstance(holder[key], Mapping) else {"quant_method": holder[key]}
    return None


def method_of(settings: Mapping[str, Any]) -> str:
    unnamed = "bitsandbytes" if settings.get("load_in_4bit") or settings.get("load_in_8bit") else "unnamed"
    return str(settings.get("quant_method") or unnamed).lower()


_PACKED_LEAVES = {"qweight", "weight_packed", "W_q", "codes", "q_weight", "trellis", "B"}
_SCALE_LEAVES = {"k_scale", "v_scale", "q_scale", "kv_scale", "prob_scale", "input_scale", "output_scale"}
_SCALE_LEAVES |= {"weight_scale", "weight_scale_inv", "weight_scale_2", "scale_weight", "scale_input"}
_STATE_LEAVES = {"absmax", "quant_map", "nested_absmax", "nested_quant_map"}


def is_packed(leaf: str, dtype: str) -> bool:
    """Whether a tensor is a weight in some other form than plain floating-point numbers."""
    return dtype not in CASTABLE and (
        leaf == "weight" or leaf in _PACKED_LEAVES or dtype.startswith("float8")
    )


def is_scale(leaf: str) -> bool:
    return leaf in _SCALE_LEAVES


def quantized_names(tensors: Mapping[str, StoredTensor]) -> set[str]:
    """Packed weights and whatever is stored with them, apart from biases. This holds for any scheme."""
    names, modules, parameters = set(), set(), defaultdict(list)
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        if is_scale(leaf):
            names.add(name)
        elif module in tensors:
            # bitsandbytes keeps its state below the weight's name, and may pack into a floating dtype.
            if leaf in _STATE_LEAVES:
                names |= {name, module}
        elif is_packed(leaf, tensor.dtype):
            if leaf == "weight" or leaf in _PACKED_LEAVES:
                modules.add(module)
            else:
                parameters[module].append(leaf + "_")
    for name in tensors if modules or parameters else ():
        module, _, leaf = name.rpartition(".")
        owned = module in modules or leaf.startswith(tuple(parameters.get(module, ())))
        if owned and leaf != "bias" and not leaf.endswith("_bias"):
            names.add(name)
    return names
