"""Convert a checkpoint to a store on a Dask cluster, and check the result.

python workflows/convert_model.py hf://openai-community/gpt2 gpt2.zarr [--scheduler tcp://host:8786]
"""

import argparse
import sys

from dask.distributed import Client

import dask_weights as dw


def connect(scheduler: str | None) -> Client:
    if scheduler:
        return Client(scheduler)
    return Client(n_workers=2, threads_per_worker=4, host="127.0.0.1", dashboard_address=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("destination", help="a place that every worker can write to")
    parser.add_argument("--dtype", help="such as bfloat16; the stored dtypes by default")
    parser.add_argument("--scheduler", help="two local workers by default")
    args = parser.parse_args()

    with connect(args.scheduler) as client:
        result = dw.convert(args.source, args.destination, dtype=args.dtype, client=client)
        checked = dw.verify(args.destination, client=client)

    print(f"Wrote {result.tensors} tensors, {result.nbytes:,} bytes, in {result.seconds:.1f} s.")
    for note in result.notes:
        print(note)
    if not checked.ok:
        sys.exit("\n".join(map(str, checked.problems)))
    print(f"Verified {result.destination}.")


if __name__ == "__main__":
    try:
        main()
    except dw.WeightsError as error:
        sys.exit(str(error))
