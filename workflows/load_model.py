"""Load a model across Dask workers, and go on with ordinary Dask work on its shards.

python workflows/load_model.py hf://openai-community/gpt2 --tp 2 --pp 2 [--scheduler tcp://host:8786]
"""

import argparse
import sys

import dask_weights as dw


def largest_weight(shard: dw.Shard) -> tuple[float, str, int]:
    """Runs on the rank's worker, where the arrays are NumPy's or CuPy's."""
    sizes = {name: float(abs(array.astype("float32")).max()) for name, array in shard.items() if array.size}
    name = max(sizes, key=sizes.get)
    return sizes[name], name, shard.rank


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("--tp", type=int)
    parser.add_argument("--pp", type=int)
    parser.add_argument("--scheduler", help="a local cluster by default")
    args = parser.parse_args()

    with dw.load(args.source, tp=args.tp, pp=args.pp, scheduler=args.scheduler) as model:
        print(model.plan.summary())
        print(f"Read {model.stats.bytes_transferred:,} bytes in {model.stats.seconds:.2f} s.")

        size, name, rank = model.client.submit(max, model.submit(largest_weight)).result()
        print(f"The largest weight is {size:.4g}, in {name} on rank {rank}.")


if __name__ == "__main__":
    try:
        main()
    except dw.WeightsError as error:
        sys.exit(str(error))
