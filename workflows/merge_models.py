"""Merge two checkpoints of one architecture as Dask arrays, a few chunks at a time, into a store.

python workflows/merge_models.py FIRST SECOND merged.zarr [--weight 0.25] [--scheduler ADDRESS]
"""

import argparse
import sys
from contextlib import nullcontext

from distributed import Client

import dask_weights as dw

FLOATS = ("bfloat16", "float16", "float32")


def merged(first, second, weight):
    """Each tensor as a Dask array. Nothing is read until they are saved."""
    if odd := sorted(first.keys() ^ second.keys()):
        sys.exit(f"Only one of the checkpoints has {odd[0]}.")
    arrays = {}
    for name in first:
        a, b = first[name].to_dask(), second[name].to_dask()
        if a.shape != b.shape or a.dtype.name not in FLOATS or b.dtype.name not in FLOATS:
            sys.exit(f"Cannot average {name}: it is {a.dtype} {a.shape} and {b.dtype} {b.shape}.")
        arrays[name] = (a.astype("float32") * (1 - weight) + b.astype("float32") * weight).astype(a.dtype)
    return arrays


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("first", help="also lends its config and tokenizer")
    parser.add_argument("second")
    parser.add_argument("store")
    parser.add_argument("--weight", type=float, default=0.5, help="the second one's share")
    parser.add_argument("--scheduler", help="to compute on; this process's threads by default")
    args = parser.parse_args(arguments)

    cluster = Client(args.scheduler) if args.scheduler else nullcontext()
    with cluster, dw.open(args.first) as first, dw.open(args.second) as second:
        result = dw.save(merged(first, second, args.weight), args.store, like=args.first)
    print(f"Merged {result.tensors} tensors, {result.nbytes:,} bytes, in {result.seconds:.1f} s.")


if __name__ == "__main__":
    try:
        main()
    except dw.WeightsError as error:
        sys.exit(str(error))
