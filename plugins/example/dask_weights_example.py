"""A third-party plugin for dask-weights: one strategy and one family."""

import dask_weights as dw


def fsdp(roles, layout, options):
    """Every tensor in runs of ceil(rows / tp) rows, as FSDP2 shards it. A scalar is on every rank."""
    for role in roles:
        for rank in range(layout.tp):
            yield rows_of(role, rank, layout.tp, options["pad"]) if role.shape else role.slice(rank)


def rows_of(role, rank, ranks, pad):
    rows, *rest = role.shape
    run = -(-rows // ranks)
    start, stop = min(rank * run, rows), min((rank + 1) * run, rows)
    box = ((start, stop), *((0, size) for size in rest))
    parts = (dw.Part(box, offset=(0,) * len(box)),) if stop > start else ()
    shape = (run if pad else stop - start, *rest)
    return dw.TensorSlice(role.name, rank, role.dtype, role.shape, shape, parts)


def flag(value):
    if not isinstance(value, bool):
        raise TypeError(value)
    return value


@dw.hookimpl
def weights_strategies():
    pad = dw.Option("pad", "true or false", flag, default=False)
    return [dw.Strategy("fsdp", ["tp"], fsdp, [pad], description="Every tensor in equal runs of rows")]


HEADS = dw.Units("attention heads", "num_attention_heads", "head_dim")
KV_HEADS = dw.Units("KV heads", "num_key_value_heads", "head_dim", repeat=True)
INTERMEDIATE = dw.Units("intermediate features", "intermediate_size")

LAYER = {
    "self_attn.q_proj": dw.column(HEADS),
    "self_attn.{k,v}_proj": dw.column(KV_HEADS),
    "self_attn.o_proj": dw.row(HEADS),
    "mlp.c_fc": dw.column(INTERMEDIATE),
    "mlp.c_proj": dw.row(INTERMEDIATE),
    "{input,post_attention}_layernorm": dw.WHOLE,
}

STARCODER2 = dw.Architecture(
    "starcoder2",
    stacks=[dw.Stack("layers", "num_hidden_layers", LAYER)],
    first={"embed_tokens": dw.EMBEDDING},
    last={"norm": dw.WHOLE, "lm_head": dw.HEAD},
    prefixes=["model"],
    defaults={
        "head_dim": lambda config: config.hidden_size // config.num_attention_heads,
        "tie_word_embeddings": True,
    },
    description="StarCoder2",
)


@dw.hookimpl
def weights_architectures():
    return [STARCODER2]
