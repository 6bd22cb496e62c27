"""OLMo 2. Its query and key norms span all heads, so they stay whole and a forward pass gathers."""

from __future__ import annotations

import dask_weights as dw
from dask_weights_plugins.architectures import llama

LAYER = llama.ATTENTION | llama.MLP | {"post_{attention,feedforward}_layernorm": dw.WHOLE}

OLMO2 = dw.Architecture(
    "olmo2",
    stacks=[dw.Stack("layers", "num_hidden_layers", LAYER)],
    first=llama.FIRST,
    last=llama.LAST,
    prefixes=["model"],
    defaults={
        **llama.DEFAULTS,
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "intermediate_size": 11008,
    },
    model_types=["olmo2", "olmo3"],
    description="OLMo 2 and OLMo 3",
)


@dw.hookimpl
def weights_architectures() -> list[dw.Architecture]:
    return [OLMO2]
