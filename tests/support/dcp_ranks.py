"""Four real ranks that save one small Llama with PyTorch's DCP, in several layouts and in both forms."""

import multiprocessing
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from tests.support.checkpoints import llama

TENSORS, CONFIG = llama(layers=2)
ODD = {
    "uneven": torch.arange(35.0).reshape(7, 5),
    "one row": torch.arange(3, dtype=torch.bfloat16)[None],
    "three dims": torch.arange(90).reshape(6, 3, 5),
    "empty": torch.empty(0, 3),
    "scalar": torch.tensor(2.5),
}


def placed(tensors, mesh, placements):
    """`placements(tensor)` gives each one's, or None for a plain tensor on every rank."""
    return {
        name: distribute_tensor(t, mesh, own, src_data_rank=None) if (own := placements(t)) else t
        for name, t in tensors.items()
    }


def states():
    line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    weights = {name: torch.from_numpy(values) for name, values in TENSORS.items()}
    strided = [_StridedShard(0, split_factor=2), Shard(0)]
    stage = dict(list(weights.items())[dist.get_rank() :: 4])
    return {
        "rows": placed(weights, line, lambda t: [Shard(0)]),
        "columns": placed(weights, line, lambda t: t.ndim == 2 and [Shard(1)]),
        "grid": placed(weights, grid, lambda t: [Shard(0), Shard(1)] if t.ndim == 2 else strided),
        "replicas": placed(weights, grid, lambda t: [Replicate(), Shard(0)]),
        "stages": stage,
        "odd": placed(ODD, line, lambda t: t.ndim and [Shard(0)]),
        "odd grid": placed(ODD, grid, lambda t: t.ndim and [Shard(0), Shard(1)]),
        "idle ranks": placed({"uneven": ODD["uneven"]}, grid, lambda t: [Shard(0), Replicate()]),
    }


def save_all(rank, root):
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", f"file://{root}/rendezvous", rank=rank, world_size=4)

    def own(name, state, writer=(), **options):
        writer = dcp.FileSystemWriter(root / "own" / name, sync_files=False, **dict(writer))
        dcp.save(state, storage_writer=writer, **options)

    def safetensors(name, state, **options):
        writer = dcp.HuggingFaceStorageWriter(root / "safetensors" / name, **options)
        writer.sync_files = False
        dcp.save(state, storage_writer=writer)

    layouts = states()
    for name, state in layouts.items():
        own(name, state)
        safetensors(name, state, save_distributed=True)
    rows = layouts["rows"]
    moments = {name: {"step": torch.tensor(3.0), "exp_avg": tensor * 2} for name, tensor in rows.items()}
    optimizer = {"state": moments, "param_groups": [{"lr": 0.1, "params": list(rows)}]}
    own("trainer", {"app": {"model": rows, "optim": optimizer}, "step": 3})
    own("titan", {**rows, "optimizer": optimizer, "train_state": {"step": torch.tensor(3)}})
    own("a file each", layouts["odd grid"], {"single_file_per_rank": False})
    own("no collectives", layouts["replicas"], use_collectives=False)
    own("odd without collectives", layouts["odd"], use_collectives=False)
    two_files = {name: 1 + number % 2 for number, name in enumerate(rows)}
    safetensors("two files", rows, save_distributed=True, fqn_to_index_mapping=two_files)
    safetensors("with a step", {**rows, "step": 3, "note": "text"}, save_distributed=True)
    safetensors("consolidated", layouts["grid"], save_distributed=True, enable_consolidation=True)
    safetensors("overwritten", rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")  # so that torch is imported once
    ranks = [fork.Process(target=save_all, args=(rank, Path(sys.argv[1])), daemon=True) for rank in range(4)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(240)
    sys.exit(any(process.exitcode != 0 for process in ranks))
