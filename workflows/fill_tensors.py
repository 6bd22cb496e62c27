"""Fill tensors that this process already owns with its rank's slices. No cluster is involved.

python workflows/fill_tensors.py hf://openai-community/gpt2
torchrun --nproc-per-node 2 workflows/fill_tensors.py hf://openai-community/gpt2
"""

import argparse
import os

import torch

import dask_weights as dw


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("--tp", type=int, default=int(os.environ.get("WORLD_SIZE", 1)))
    parser.add_argument("--rank", type=int, default=int(os.environ.get("RANK", 0)))
    args = parser.parse_args(arguments)
    device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"

    # An engine has its own parameters by now. The plan gives the shapes that they must have.
    _, slices = dw.plan(args.source, tp=args.tp).distributions[args.rank]
    tensors = {s.name: torch.empty(s.shape, dtype=getattr(torch, s.dtype), device=device) for s in slices}

    shard = dw.load_rank(args.source, rank=args.rank, tp=args.tp, into=tensors)

    total = sum(tensor.double().sum().item() for tensor in tensors.values())
    print(f"rank {shard.rank}: filled {len(tensors)} tensors, {shard.nbytes:,} bytes, sum {total:.6g}")


if __name__ == "__main__":
    main()
