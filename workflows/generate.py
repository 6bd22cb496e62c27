"""Load a model across Dask workers and generate text on them, tensor- and pipeline-parallel.

python workflows/generate.py "What is the capital of France?"
"""

import argparse
import json

from parallel_forward import generate
from transformers import AutoTokenizer

import dask_weights as dw


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--source", default="hf://HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokenizer", help="a hub name or a folder (default: the source)")
    parser.add_argument("--tp", type=int, default=3)
    parser.add_argument("--pp", type=int, default=2)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--max-new-tokens", type=int, default=40)
    parser.add_argument("--scheduler", help="a Dask scheduler's address (default: start a local cluster)")
    parser.add_argument("--json", action="store_true", help="print the token ids too")
    args = parser.parse_args()

    name, revision = args.tokenizer or args.source, ""
    if name.startswith("hf://"):
        name, _, revision = name.removeprefix("hf://").partition("@")
    tokenizer = AutoTokenizer.from_pretrained(name, revision=revision or None)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": args.prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    else:
        prompt = tokenizer(args.prompt)["input_ids"]

    with dw.load(args.source, tp=args.tp, pp=args.pp, dtype=args.dtype, scheduler=args.scheduler) as model:
        stop = [tokenizer.eos_token_id]
        tokens = model.run(generate, prompt, args.max_new_tokens, stop, process_group=True)[0]

    text = tokenizer.decode(tokens, skip_special_tokens=True)
    print(json.dumps({"prompt": prompt, "tokens": tokens, "text": text}) if args.json else text)


if __name__ == "__main__":
    main()
