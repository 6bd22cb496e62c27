"""A model's layers, their order, and the layers that need each tensor.

Where no family's rule names a tensor, the naming habits that models share say where it stands. That only
decides which stage holds it. It never decides a cut.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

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


class LayerNumbers:
    """Numbers the layers of all stacks in one run, and says which layers need each tensor.

    `counts` are the config's layers by stack. Up to `extra` more, which predict further tokens, may
    follow the last stack; they read its final output, so they stay with its last layer."""

    def __init__(self, sites: Iterable[Site], counts: Mapping[int, int], extra: int) -> None:
        numbers = defaultdict(set)
        for site in sites:
            if site.stack is not None and site.number is not None:
                numbers[site.stack].add(site.number)
        self.total = 0
        self.notes: list[str] = []
        self._offsets: dict[int, int] = {}
        self._layers: dict[int | None, tuple[int, ...]] = {}
        for stack in sorted(numbers):
            stored, count = sorted(numbers[stack]), counts.get(stack)
            if count and stack == max(numbers) and stored[0] < count and stored[-1] < count + extra:
                stored = [number for number in stored if number < count]
            if count and (len(stored) != count or stored[-1] >= count):
                self.notes.append(
                    f"The config gives {count} layers, but {len(stored)} are stored "
                    f"(numbered {stored[0]} to {stored[-1]})."
                )
            self._offsets[stack] = self.total
            self._layers[stack] = tuple(self.total + number for number in stored)
            self.total += max(numbers[stack]) + 1
        self.starts = tuple(layers[0] for layers in self._layers.values()) or (0,)
        self._layers[None] = tuple(layer for layers in self._layers.values() for layer in layers) or (0,)
        self.end = self._layers[None][-1]

    def layer(self, site: Site) -> int | None:
        if site.stack is None or site.number is None:
            return None
        return self._offsets[site.stack] + site.number

    def needed_by(self, site: Site) -> tuple[int, ...]:
        if site.position == "layer":
            return (min(self.layer(site) or 0, self.end),)
        layers = self._layers.get(site.stack) or self._layers[None]
        return layers if site.position == "every" else layers[:1] if site.position == "first" else layers[-1:]
