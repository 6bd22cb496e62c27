"""Stream whole tensors into a `load_weights` function, the form that vLLM's and SGLang's models take.

python workflows/stream_weights.py hf://openai-community/gpt2 --budget 256MiB
"""

import argparse

import dask_weights as dw


def load_weights(weights):
    """An engine would copy its part of each tensor here. This one looks for values that are not finite."""
    tensors = elements = 0
    for name, tensor in weights:
        if not tensor.float().isfinite().all():
            print(f"{name} has values that are not finite")
        tensors, elements = tensors + 1, elements + tensor.numel()
    print(f"{tensors} tensors, {elements:,} elements")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("--budget", default="1GiB", help="how much to read ahead")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    args = parser.parse_args(arguments)
    load_weights(dw.iter_weights(args.source, budget=args.budget, device=args.device))


if __name__ == "__main__":
    main()
