"""What hybrids have in place of attention: state spaces, linear attention and short convolutions."""

from __future__ import annotations

from collections.abc import Callable

import dask_weights as dw
from dask_weights_plugins.architectures.components.attention import LATENT_VALUE, PER_HEAD
from dask_weights_plugins.architectures.components.decoder import whole

_CHANNELS = dw.Units("channels", None)

# Mamba. Every channel is on its own, but for the step, B and C, which come from all of them.
MAMBA = {
    "in_proj": dw.column(_CHANNELS, _CHANNELS),
    "{conv1d.weight,conv1d.bias,A_log,D}": dw.along(0, _CHANNELS),
    "{x_proj,out_proj}": dw.row(_CHANNELS),
    "dt_proj": dw.column(_CHANNELS),
    **whole("{dt,b,c}_layernorm"),
}


def mamba2(
    heads: str, head_size: str | Callable[[dw.Settings], int], groups: str, state_size: str
) -> dict[str, dw.Rule]:
    """Mamba-2, from the config's keys. The heads of a group share its B and C, as they would a KV head."""
    inner, per_head = dw.Units("state-space heads", heads, head_size), dw.Units("state-space heads", heads)
    state = dw.Units("state-space groups", groups, state_size, repeat=True)
    return {
        "in_proj": dw.column(inner, inner, state, state, per_head),  # gate, input, B, C, step
        "conv1d.{weight,bias}": dw.along(0, inner, state, state),
        "{dt_bias,A_log,D}": dw.along(0, per_head),
        "norm": dw.gathered(dw.along(0, inner)),
        "out_proj": dw.row(inner),
    }


def _values_a_key(config: dw.Settings) -> int:
    return config.linear_num_value_heads // config.linear_num_key_heads


def _key_head(width: Callable[[dw.Settings], int]) -> dw.Rule:
    return dw.column(dw.Units("linear key heads", "linear_num_key_heads", width))


_KEYS = dw.Units("linear key heads", "linear_num_key_heads", "linear_key_head_dim")
_VALUES = dw.Units("linear value heads", "linear_num_value_heads", "linear_value_head_dim")
_PER_VALUE = dw.Units("linear value heads", "linear_num_value_heads")

# Gated DeltaNet, with its projections fused in blocks or key head by key head.
GATED_DELTA = {
    "in_proj": dw.column(_KEYS, _KEYS, _VALUES, _VALUES, _PER_VALUE, _PER_VALUE),
    "in_proj_qkv": dw.column(_KEYS, _KEYS, _VALUES),
    "in_proj_qkvz": _key_head(
        lambda c: 2 * (c.linear_key_head_dim + _values_a_key(c) * c.linear_value_head_dim)
    ),
    "in_proj_ba": _key_head(lambda config: 2 * _values_a_key(config)),
    "in_proj_z": dw.column(_VALUES),
    "in_proj_{a,b}": dw.column(_PER_VALUE),
    "conv1d": dw.along(0, _KEYS, _KEYS, _VALUES),
    "{dt_bias,A_log}": dw.along(0, _PER_VALUE),
    **whole("{norm,out_norm}"),
    "out_proj": dw.row(_VALUES),
}

# Kimi's delta attention. It shares q_proj and o_proj with latent attention, so a family gives its layers
# their heads under the same keys.
KIMI_DELTA = {
    "{k_proj,v_proj,f_b_proj,g_b_proj}": dw.column(LATENT_VALUE),
    "b_proj": dw.column(PER_HEAD),
    "{q_conv1d,k_conv1d,v_conv1d,dt_bias}": dw.along(0, LATENT_VALUE),
    "A_log": dw.along(0, PER_HEAD),
    **whole("{f_a_proj,g_a_proj,o_norm}"),
}

SHORT_CONVOLUTION = {
    "in_proj": dw.column(_CHANNELS, _CHANNELS, _CHANNELS),
    "conv.{weight,bias}": dw.along(0, _CHANNELS),
    "out_proj": dw.row(_CHANNELS),
}
