"""Leave a model resident under a name, then map it from other processes without a copy.

    python workflows/attach_resident.py hf://openai-community/gpt2 --tp 2

Each step runs in a process of its own, as it would in a deployment.
"""

import argparse
import multiprocessing
import os
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

from distributed import LocalCluster

import dask_weights as dw


def load(scheduler, name, source, tp):
    with dw.load(source, scheduler=scheduler, name=name, tp=tp) as model:
        return f"loaded {model.stats.bytes_transferred:,} bytes as {name!r}"


def serve(scheduler, name, rank):
    """An inference process. `shard.to_torch()` would give the same memory as tensors."""
    attach = dw.attach  # imported on first use, which is not part of attaching
    start = time.perf_counter()
    shard = attach(name, rank=rank, scheduler=scheduler)
    seconds = time.perf_counter() - start
    first = shard[min(shard)]
    checksum = zlib.crc32((first.get() if shard.device == "cuda" else first).tobytes())
    return f"attached rank {rank} in {seconds * 1000:.0f} ms; {min(shard)} has CRC {checksum:08x}"


def in_new_process(step, *args):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
        print(f"process {process.submit(os.getpid).result()}: {process.submit(step, *args).result()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("--name", default="chat")
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--scheduler", help="a Dask scheduler on this host (default: start a local cluster)")
    args = parser.parse_args()

    with ExitStack() as stack:
        scheduler = args.scheduler
        if scheduler is None:
            cluster = LocalCluster(n_workers=args.tp, host="127.0.0.1", dashboard_address=None)
            scheduler = stack.enter_context(cluster).scheduler_address
        in_new_process(load, scheduler, args.name, args.source, args.tp)
        try:
            for rank in range(args.tp):
                in_new_process(serve, scheduler, args.name, rank)
        finally:
            dw.unload(args.name, scheduler=scheduler)


if __name__ == "__main__":
    main()
