"""Proves a cut by computation, with transformers' own forward pass as the only judge of a layout.

The whole model runs once, and its output is recorded wherever ranks would reduce: after each attention,
MLP, set of experts, embedding and head. Then each rank runs the same code with its own slices and its share
of the heads. At each such point its partial output is kept and replaced by the recorded one, as a reduce
would do. The partial outputs must sum to the recorded ones.
"""

import copy
import functools
import re
from collections import defaultdict
from contextlib import contextmanager
from typing import NamedTuple

import torch
import xxhash
from safetensors import safe_open

import dask_weights as dw

REDUCED = re.compile(
    r"\.\d+\.(.*\.)?(o_proj|out_proj|c_proj|down_proj|fc2|o|wo|dense_4h_to_h|experts|(self_attention|attention|output)\.dense)$"
)
TOLERANCE = 1e-4  # of a tensor's largest value


class WrongResult(AssertionError):
    """The ranks do not compute what the whole model does."""


class Rank(NamedTuple):
    arrays: dict
    after_reduce: set

    @classmethod
    def of(cls, shard):
        return cls(dict(shard), {piece.name for piece in shard.slices if piece.add_after_reduce})


class Proof:
    """`model` is the whole model, as transformers holds it, and `folder` has its checkpoint."""

    def __init__(self, model, folder):
        self.model, self.folder = model, folder
        self.config = model.config.get_text_config()
        self.vocabulary = getattr(self.config, "vocab_size", None)
        self.whole = model.state_dict()
        self.stored_as = _stored_names(folder)
        self.inputs = _inputs(model)
        self.reduced = [name for name, module in model.named_modules() if self._reduces(name, module)]
        self.gathered = _norms_across_heads(model)
        self.recorded, self.order = defaultdict(list), []
        with _hooks(model, self._record):
            self.output = self._forward(model)
        assert sum(bool(REDUCED.search(name)) for name in self.recorded) >= 4

    def check(self, source=None, **options):
        """Load every rank of a layout, from the folder or another form of it, and prove the result."""
        load = functools.partial(dw.load_rank, source or self.folder, device="cpu", **options)
        first = load(rank=0)
        shards = [first, *(load(rank=rank) for rank in range(1, first.layout.world_size))]
        self.check_ranks([Rank.of(shard) for shard in shards], first.layout)

    def check_ranks(self, ranks, layout):
        local = copy.deepcopy(self.model)
        _share_heads(local, self.config, layout.tp)
        partials = []
        for place in range(layout.dp * layout.tp):
            replica, tp_rank = divmod(place, layout.tp)
            stages = [
                ranks[(replica * layout.pp + stage) * layout.tp + tp_rank] for stage in range(layout.pp)
            ]
            self._check_stages(stages)
            self._install(local, stages, place, layout)
            partials.append(self._run(local, tp_rank, layout.tp))
        for name in self.recorded.keys() & self.reduced:
            group = max(layout.tp, layout.ep) if name.endswith("experts") else layout.tp
            for start in range(0, len(partials), group):
                for call, expected in enumerate(self.recorded[name]):
                    total = sum(partial[name][call] for partial in partials[start : start + group])
                    _compare(total, expected, f"the sum of {name}")

    def _reduces(self, name, module):
        tokens = getattr(module, "num_embeddings", None) or getattr(module, "out_features", 0)
        return "vision_tower" not in name and bool(REDUCED.search(name) or tokens == self.vocabulary)

    def _record(self, name, module, args, output):
        self.order.append(name)
        if name in self.reduced:
            self.recorded[name].append(output.clone())
        if name in self.gathered:
            self.recorded[name].append(args[0].clone())

    @torch.no_grad()
    def _forward(self, model):
        return [value for value in model(**self.inputs).values() if isinstance(value, torch.Tensor)]

    def _check_stages(self, stages):
        """The pass must find each module's tensors without going back a stage, and use every stage."""
        stage, used = 0, set()
        for module in self.order:
            for _, tensor in self.model.get_submodule(module).named_parameters(recurse=False):
                if module.endswith("experts") or not module:  # experts are spread; the root spans all stages
                    continue
                names = self.stored_as[_digest(tensor)]
                while not names & stages[stage].arrays.keys():
                    stage += 1
                    if stage == len(stages):
                        raise WrongResult(f"{module} is on no stage that the pass has yet to leave")
                used.add(stage)
        assert used == set(range(len(stages)))

    def _install(self, local, stages, place, layout):
        tp_rank, sharers = place % layout.tp, max(1, layout.tp // layout.ep)
        arrays = {name: torch.from_numpy(array) for stage in stages for name, array in stage.arrays.items()}
        after_reduce = set().union(*(stage.after_reduce for stage in stages))

        def own(whole, adds):
            names = self.stored_as[_digest(whole)] & arrays.keys()
            if not names:
                return None
            # One rank's adding it stands for adding it once, after the reduce.
            return arrays[min(names)] * (adds or min(names) not in after_reduce)

        for name, tensor in local.state_dict(keep_vars=True).items():
            whole = self.whole[name]
            if ".experts." in name:
                count = len(whole) // layout.ep
                first = place // sharers % layout.ep * count
                adds = place % sharers == sharers - 1
                tensor.data = _own_experts(name, whole, first, count, lambda part: own(part, adds))  # noqa: B023
            elif self.vocabulary in whole.shape:
                dim = whole.shape.index(self.vocabulary)
                tensor.data = _spread(own(whole, True), whole, dim, self._tokens(tp_rank, layout.tp))
            else:
                tensor.data = own(whole, tp_rank == layout.tp - 1)
        for module in local.modules():
            if hasattr(module, "nf"):  # GPT-2's linear module remembers its number of outputs
                module.nf = module.weight.shape[1]

    def _tokens(self, tp_rank, tp):
        run = -(-self.vocabulary // tp)
        return slice(tp_rank * run, min(self.vocabulary, (tp_rank + 1) * run))

    def _run(self, local, tp_rank, tp):
        partial = defaultdict(list)

        def reduce(name, module, args, output):
            if name in self.reduced:
                partial[name].append(output.clone())
                return self.recorded[name][len(partial[name]) - 1].clone()
            if name in self.gathered:
                return output[..., self._own_features(name, tp_rank, tp)]

        def gather(name, module, args, kwargs):
            if name in self.gathered:
                (whole,) = self.recorded[name]
                _compare(args[0], whole[..., self._own_features(name, tp_rank, tp)], f"the input of {name}")
                return (whole,), kwargs
            return args, _own_alibi(module, kwargs, tp_rank, tp)

        with _hooks(local, reduce, gather):
            try:
                outputs = self._forward(local)
            except RuntimeError as error:
                raise WrongResult(f"a rank's slices do not fit together: {error}") from error
        for output, expected in zip(outputs, self.output, strict=True):
            own = self._tokens(tp_rank, tp) if expected.shape[-1] == self.vocabulary else slice(None)
            _compare(output[..., own], expected[..., own], "the model's output")
        return partial

    def _own_features(self, norm, tp_rank, tp):
        heads = (
            self.config.num_attention_heads if norm.endswith("q_norm") else self.config.num_key_value_heads
        )
        width = self.recorded[norm][0].shape[-1] // heads
        first = tp_rank * heads // tp
        return slice(first * width, (first + max(1, heads // tp)) * width)


def _compare(actual, expected, what):
    if actual.shape != expected.shape:
        raise WrongResult(f"{what} has shape {list(actual.shape)}, not {list(expected.shape)}")
    error = float((actual - expected).abs().max() / expected.abs().max())
    if not error < TOLERANCE:
        raise WrongResult(f"{what} is off by {error:.2g} of its largest value")


@contextmanager
def _hooks(model, after, before=lambda name, module, args, kwargs: None):
    handles = []
    for name, module in model.named_modules():
        handles.append(module.register_forward_hook(lambda *call, name=name: after(name, *call)))
        handles.append(
            module.register_forward_pre_hook(lambda *call, name=name: before(name, *call), with_kwargs=True)
        )
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def _digest(tensor):
    return tensor.shape, xxhash.xxh3_64_digest(tensor.detach().float().contiguous().numpy())


def _stored_names(folder):
    """Stored names by value. This pairs them with the model's tensors without knowing any renaming."""
    names = defaultdict(set)
    with safe_open(folder / "model.safetensors", "pt") as file:
        for name in file.keys():  # noqa: SIM118
            names[_digest(file.get_tensor(name))].add(name)
    return names


def _inputs(model):
    random, config = torch.Generator().manual_seed(1), model.config

    def tokens(length):
        # From all over the vocabulary, so that every rank embeds some.
        return torch.linspace(3, config.get_text_config().vocab_size - 2, length).long()[None]

    inputs = {"use_cache": False}
    if vision := (config if config.model_type == "vit" else getattr(config, "vision_config", None)):
        inputs["pixel_values"] = torch.randn(1, 3, vision.image_size, vision.image_size, generator=random)
    if config.model_type == "whisper":
        shape = (1, config.num_mel_bins, 2 * config.max_source_positions)
        inputs["input_features"] = torch.randn(shape, generator=random)
    elif config.model_type != "vit":
        inputs["input_ids"] = tokens(24)
    if config.model_type == "gemma3":
        inputs["input_ids"][0, 1] = config.image_token_id
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens(9)
    if getattr(config, "add_cross_attention", False):
        inputs["encoder_hidden_states"] = torch.randn(1, 5, config.hidden_size, generator=random)
    return inputs


def _norms_across_heads(model):
    if not model.config.model_type.startswith("olmo"):
        return []
    return [name for name, _ in model.named_modules() if name.endswith(("q_norm", "k_norm"))]


def _share_heads(model, config, tp):
    """Tell each attention module that it has a rank's share of the heads."""
    for name, module in model.named_modules():
        if "vision_tower" in name or not type(module).__name__.endswith("Attention"):
            continue
        for size in ("num_heads", "n_heads", "split_size", "embed_dim"):
            if hasattr(module, size):
                setattr(module, size, getattr(module, size) // tp)
        if hasattr(module, "num_key_value_groups"):
            heads = config.num_attention_heads
            module.num_kv_heads = max(1, heads // module.num_key_value_groups // tp)
            module.num_key_value_heads = module.num_kv_heads
            module.num_key_value_groups = heads // tp // module.num_kv_heads
            module.config = copy.copy(module.config)
            module.config.num_attention_heads = heads // tp


def _own_alibi(module, kwargs, tp_rank, tp):
    """ALiBi's slopes are computed for all heads, and a rank takes its own."""
    kind = type(module).__name__
    if kind == "BloomAttention":
        return kwargs | {"alibi": kwargs["alibi"].chunk(tp, 0)[tp_rank]}
    if kind == "FalconAttention" and module.config.alibi:
        return kwargs | {"attention_mask": kwargs["attention_mask"].chunk(tp, 1)[tp_rank]}
    return kwargs


def _spread(part, whole, dim, tokens):
    """A rank's run of a vocabulary among zeros, so that the ranks' outputs add up."""
    result = torch.zeros_like(whole)
    place = result.narrow(dim, tokens.start, tokens.stop - tokens.start)
    if place.shape != part.shape:
        raise WrongResult(f"a run of the vocabulary has shape {list(part.shape)}, not {list(place.shape)}")
    place.copy_(part)
    return result


def _own_experts(name, whole, first, count, own):
    """A rank's experts, stacked at their places among experts of zeros, which add nothing."""
    held = own(whole)
    if held is None:
        halves = 2 if name.endswith("gate_up_proj") else 1
        parts = [[own(half) for half in expert.chunk(halves)] for expert in whole]
        numbers = [number for number, found in enumerate(parts) if any(part is not None for part in found)]
        if numbers != list(range(first, first + count)):
            raise WrongResult(f"a rank holds the experts {numbers} of {name}")
        held = torch.stack([torch.cat(parts[number]) for number in numbers])
    if len(held) != count:
        raise WrongResult(f"a rank holds {len(held)} experts of {name}, not {count}")
    result = held.new_zeros(len(whole), *held.shape[1:])
    result[first : first + count] = held
    return result
