"""Small checkpoints written by the safetensors library, for tests to read."""

import json
from pathlib import Path

import ml_dtypes  # noqa: F401 (lets NumPy take "bfloat16" as a name)
import numpy as np
from safetensors.numpy import save_file

MEDIUM = {"hidden": 256, "heads": 8, "kv_heads": 4, "head_size": 32, "intermediate": 1024, "vocab": 2048}


def llama(
    layers=4, hidden=32, heads=4, kv_heads=2, head_size=8, intermediate=64, vocab=96, tied=False, seed=0
):
    """(tensors, config) with Llama's names. Every float32 element is distinct."""
    shapes = {"model.embed_tokens.weight": (vocab, hidden)}
    for layer in range(layers):
        for name, shape in {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (heads * head_size, hidden),
            "self_attn.k_proj": (kv_heads * head_size, hidden),
            "self_attn.v_proj": (kv_heads * head_size, hidden),
            "self_attn.o_proj": (hidden, heads * head_size),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (intermediate, hidden),
            "mlp.up_proj": (intermediate, hidden),
            "mlp.down_proj": (hidden, intermediate),
        }.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = shape
    shapes["model.norm.weight"] = (hidden,)
    if not tied:
        shapes["lm_head.weight"] = (vocab, hidden)

    # Consecutive bit patterns from 1.0 upwards stay distinct at any size.
    tensors, start = {}, 0x3F800000 + seed
    for name, shape in shapes.items():
        size = int(np.prod(shape))
        tensors[name] = np.arange(start, start + size, dtype=np.uint32).view(np.float32).reshape(shape)
        start += size
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "intermediate_size": intermediate,
        "vocab_size": vocab,
        "tie_word_embeddings": tied,
    }
    return tensors, config


def save(folder, tensors, config=None, files=1):
    """Write a Hugging Face folder: one file, or `files` shards and an index."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    if files == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    weight_map = {}
    for number, names in enumerate(np.array_split(list(tensors), files), 1):
        file = f"model-{number:05}-of-{files:05}.safetensors"
        save_file({str(name): tensors[name] for name in names}, folder / file)
        weight_map |= dict.fromkeys(map(str, names), file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def expected_shard(tensors, rank, tp=1, pp=1, kv_heads=2, layers=4):
    """What a rank of a `llama()` must hold, worked out with NumPy alone. Stages have equal layers."""
    stage, part, shard = rank // tp % pp, rank % tp, {}
    for name, tensor in tensors.items():
        if ".layers." in name:
            home = int(name.split(".")[2]) * pp // layers
        else:
            home = 0 if "embed_tokens" in name else pp - 1
        if home != stage:
            continue
        if "norm" in name:
            shard[name] = tensor
        elif "o_proj" in name or "down_proj" in name:
            shard[name] = np.split(tensor, tp, axis=1)[part]
        elif ("k_proj" in name or "v_proj" in name) and tp > kv_heads:
            shard[name] = np.split(tensor, kv_heads)[part * kv_heads // tp]
        else:
            shard[name] = np.split(tensor, tp)[part]
    return shard


def assert_shards(shards, tensors, **layout):
    """`shards` are every rank's arrays, in rank order."""
    assert shards
    for rank, shard in enumerate(shards):
        expected = expected_shard(tensors, rank, **layout)
        assert set(shard) == set(expected)
        for name, array in expected.items():
            np.testing.assert_array_equal(shard[name], array, f"rank {rank}: {name}", strict=True)
