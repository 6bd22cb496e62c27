"""Publish a new version of a model as a trainer would, and reload only what changed.

python workflows/reload_model.py gpt2.zarr gpt2-v2.zarr --tensor h.0.mlp.c_fc.weight [--scheduler ADDRESS]
"""

import argparse
import sys

import dask_weights as dw


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("store")
    parser.add_argument("new_store", help="a place that every worker can read")
    parser.add_argument("--tensor", required=True, help="the tensor to halve, in place of training")
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--scheduler", help="a local cluster by default")
    args = parser.parse_args()

    with dw.load(args.store, tp=args.tp, scheduler=args.scheduler) as model:
        print(f"The load read {model.stats.bytes_transferred:,} bytes.")

        weights = dw.load_rank(args.store, device="cpu")
        weights[args.tensor][...] /= 2
        dw.convert(weights, args.new_store, like=args.store)

        model.reload(args.new_store)
        print(f"The reload read {model.stats.bytes_transferred:,} bytes.")


if __name__ == "__main__":
    try:
        main()
    except dw.WeightsError as error:
        sys.exit(str(error))
