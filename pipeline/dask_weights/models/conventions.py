"""Layers and their order, from the naming habits that models share.

This only decides which stage holds a tensor that no family's rule names. It never decides a cut.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping

from dask_weights.checkpoint.index import StoredTensor
from dask_weights.models.architecture import Position, Site
from dask_weights.models.patterns import is_number

_LAYER_WORDS = {"layers", "layer", "h", "blocks", "block", "blk", "stages", "resblocks"}
_TOWER_WORDS = {"vision", "visual", "audio", "image", "modal", "mm", "connector", "extractor"}
_INPUT_WORDS = {"embed", "embedding", "embeddings", "embedder", "emb", "embd", "wte", "wpe", "shared", "stem"}
_INPUT_WORDS |= {
    "patch",
    "token",
    "pos",
    "position",
    "conv",
    "bn",
    "pre",
    "feature",
    "input",
    "rotary",
    "rope",
}
_OUTPUT_WORDS = {"head", "out", "output", "final", "classifier"}
_TASK_WORDS = {"head", "heads", "predictor", "classifier"}
_HEAD_NAMES = {"lm_head", "embed_out", "output", "head", "proj_out", "output_layer", "vocab_projector"}
_TOKEN_NAMES = {"embed_tokens", "wte", "word_embeddings", "tok_embeddings", "embed_in", "shared"}
_TOKEN_NAMES |= {"embedding", "embeddings", "embed", "token_embedding", "tok_emb", "token_embd"}
_STACK_ORDER = {"encoder": -2, "down": -1, "input": -1, "up": 1, "output": 1, "decoder": 2, "mtp": 3}


def guess_sites(tensors: Mapping[str, StoredTensor]) -> dict[str, Site]:
    """A site for every tensor of a family that no plugin describes."""
    numbered = {name: found for name in tensors if (found := _first_number(name))}
    sizes: dict[str, int] = defaultdict(int)
    for name, (path, _) in numbered.items():
        sizes[path] += tensors[name].nbytes
    paths = _stacks(sizes)
    stacks = {path: stack for stack, path in enumerate(paths)}
    # A tensor beside exactly one stack, such as the encoder's final norm, stays with that stack.
    parents: dict[str, int | None] = {}
    for stack, path in enumerate(paths):
        parent = path.rpartition(".")[0]
        parents[parent] = None if parent in parents or not parent else stack

    sites = {}
    for name in tensors:
        if name in numbered and numbered[name][0] in stacks:
            path, number = numbered[name]
            sites[name] = Site("layer", stacks[path], number, None)
        else:
            owner = next((stack for parent, stack in parents.items() if name.startswith(parent + ".")), None)
            sites[name] = Site(guess_position(name), owner, None, None)
    return sites


def guess_position(name: str) -> Position:
    """What feeds the layers goes first; norms, poolers and task heads go last."""
    words = _words(name)
    feeds = words & _TOWER_WORDS or (words & _INPUT_WORDS and not words & _OUTPUT_WORDS)
    return "first" if feeds else "last"


def guess_tie(name: str) -> str | None:
    module, _, leaf = name.rpartition(".")
    if leaf not in ("weight", "qweight") or _words(name) & _TOWER_WORDS:
        return None
    last = module.rpartition(".")[2]
    return "head" if last in _HEAD_NAMES else "embedding" if last in _TOKEN_NAMES else None


def _first_number(name: str) -> tuple[str, int] | None:
    segments = name.split(".")
    for depth, segment in enumerate(segments):
        if is_number(segment):
            return ".".join(segments[:depth]), int(segment)
    return None


def _stacks(sizes: Mapping[str, int]) -> list[str]:
    """The numbered lists that are layers, in running order. A small list is a head or a projector."""
    body = [path for path in sizes if not _words(path) & (_TOWER_WORDS | _TASK_WORDS)] or list(sizes)
    largest = max((sizes[path] for path in body), default=0)
    layers = [
        path for path in body if sizes[path] * 4 >= largest or _words(path.rpartition(".")[2]) & _LAYER_WORDS
    ]
    return sorted(layers, key=_running_order)


def _running_order(path: str) -> tuple[int, str]:
    natural = re.sub(r"[0-9]+", lambda digits: digits[0].zfill(9), path)
    return sum(_STACK_ORDER.get(word, 0) for word in _words(path)), natural


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+", name.lower()))
