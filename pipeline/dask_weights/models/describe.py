"""Gives every tensor of a checkpoint its role."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dask_weights.checkpoint.index import Checkpoint, StoredTensor
from dask_weights.errors import PlanError
from dask_weights.models.apply_rules import Cutter, Treatment, choose_rules
from dask_weights.models.architecture import Architecture, Site, find_sites
from dask_weights.models.layers import LayerNumbers, guess_position, guess_sites, guess_tie
from dask_weights.models.patterns import Match
from dask_weights.models.quantization.schemes import Quantization
from dask_weights.models.roles import Role, valid_tp
from dask_weights.models.rules import Rule, Settings
from dask_weights.models.tp_plan.apply import apply_tp_plan


@dataclass(frozen=True)
class Description:
    family: str | None
    roles: Mapping[str, Role]
    total_layers: int
    notes: tuple[str, ...] = ()

    @cached_property
    def valid_tp(self) -> list[int]:
        return valid_tp(self.roles.values())


def describe(
    checkpoint: Checkpoint,
    families: Collection[Architecture],
    schemes: Collection[Quantization],
    tp_plan: Mapping[str, str] | None = None,
    dtypes: Mapping[str, str] | None = None,
) -> Description:
    """The family and the roles, from names, shapes and the config alone. `dtypes` are those after a cast."""
    tensors, config = checkpoint.tensors, checkpoint.config
    family, sites = _recognise(tensors, config, families)
    settings = Settings(_text_config(config), family.defaults if family else {})
    unnamed = [name for name in tensors if name not in sites]
    sites |= {name: Site(guess_position(name), None, None, None) for name in unnamed}
    rules = choose_rules(sites, settings)
    ties = _ties(sites, rules, tensors) if family else _guessed_ties(sites, settings)
    if tp_plan:
        rules |= apply_tp_plan(tp_plan, tensors, rules, settings)

    cutter = Cutter(config, settings, schemes)
    treatments = cutter.treat(rules, tensors)
    numbers = _number_layers(family, sites, settings)
    tied = _tied_needs(ties, sites, numbers, bool(settings.get("tie_word_embeddings", family is None)))
    fallback = Treatment(refusal=None if family or tp_plan else _unknown(config, families))

    roles = {}
    for name, tensor in tensors.items():
        site, treatment = sites[name], treatments.get(name)
        if treatment is None:
            treatment = (
                cutter.unmatched(tensor, family.name) if family and site.position == "layer" else fallback
            )
        expert = rules[name].expert if treatment.experts else None
        if expert is not None and expert >= treatment.experts:
            refusal = f"it is of expert {expert}, but the config gives {treatment.experts} experts"
            treatment, expert = Treatment(refusal=refusal, understood=False), None
        dtype = dtypes[name] if dtypes else tensor.dtype
        needed_by = tied.get(name) or numbers.needed_by(site)
        roles[name] = Role(name, dtype, tensor.shape, numbers.layer(site), needed_by, *treatment, expert)

    notes = list(numbers.notes)
    if family and (strays := [name for name in unnamed if name not in rules]):
        more = f" and {len(strays) - 1} more" if len(strays) > 1 else ""
        notes.append(
            f"Outside the layers and kept whole, as no {family.name} rule names them: {strays[0]}{more}."
        )
    return Description(family.name if family else None, roles, numbers.total, tuple(notes))


def _recognise(
    tensors: Mapping[str, StoredTensor], config: Mapping[str, Any], families: Collection[Architecture]
) -> tuple[Architecture | None, dict[str, Site]]:
    """The config names the family, and the tensors' names must bear it out."""
    for model_type in (config.get("model_type"), _text_config(config).get("model_type")):
        for family in families:
            if model_type in family.model_types:
                sites = find_sites(family, tensors, wrapped="text_config" in config)
                if any(site.position == "layer" for site in sites.values()):
                    return family, sites
    return None, guess_sites(tensors)


def _text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    nested = config.get("text_config")
    if not isinstance(nested, Mapping):
        return config
    # transformers has kept the tie on either level.
    outer = config.get("tie_word_embeddings")
    return {**nested, "tie_word_embeddings": outer or nested.get("tie_word_embeddings", outer)}


def _unknown(config: Mapping[str, Any], families: Collection[Architecture]) -> str:
    model_type = config.get("model_type")
    if not config:
        cause = "there is no config.json to name its family"
    elif not model_type:
        cause = "its config has no model_type to name its family"
    elif any(model_type in family.model_types for family in families):
        cause = f"the tensors are not named as the {model_type!r} family names them"
    else:
        cause = f"no plugin describes the family {model_type!r:.80}"
    return f"{cause}. Load it whole or by pipeline (pp), or give rules with tp_plan"


def _number_layers(
    family: Architecture | None, sites: Mapping[str, Site], settings: Settings
) -> LayerNumbers:
    sizes = [stack.count for stack in family.stacks] if family else []
    if not family and {site.stack for site in sites.values()} <= {0, None}:
        sizes = ["num_hidden_layers"]
    counts, extra = {}, 0
    # The stored layers decide. The config's numbers only tell which of them are extra, or missing.
    for stack, size in enumerate(sizes):
        with suppress(PlanError):
            counts[stack] = settings.size(size, "number of layers")
    with suppress(PlanError):
        extra = settings.size("num_nextn_predict_layers", "number of extra layers")
    return LayerNumbers(sites.values(), counts, extra)


def _outer(sites: Mapping[str, Site]) -> Iterable[str]:
    return (name for name, site in sites.items() if site.position != "layer")


def _ties(
    sites: Mapping[str, Site], rules: Mapping[str, Match[Rule]], tensors: Mapping[str, StoredTensor]
) -> dict[str, str | None]:
    # A head whose weight is tied may still store a bias, which is no stand-in for anything.
    return {
        name: rules[name].value.tie
        for name in _outer(sites)
        if name in rules
        and (rules[name].leaf != "bias" and (rules[name].leaf or len(tensors[name].shape) == 2))
    }


def _guessed_ties(sites: Mapping[str, Site], settings: Settings) -> dict[str, str | None]:
    ties = {name: guess_tie(name) for name in _outer(sites)}
    # A head with no embedding may just belong to a model of sound or images.
    return ties if "embedding" in ties.values() or settings.get("tie_word_embeddings") else {}


def _tied_needs(
    ties: Mapping[str, str | None], sites: Mapping[str, Site], numbers: LayerNumbers, tied: bool
) -> dict[str, tuple[int, ...]]:
    """Where embeddings and heads are needed. If one of a tied pair is stored, it does both jobs."""
    stored = set(ties.values())
    needs = {}
    for name, tie in ties.items():
        layers = set(numbers.needed_by(sites[name]))
        if tie == "embedding" and sites[name].stack is None:
            layers |= set(numbers.starts)
        if tie == "embedding" and tied and "head" not in stored:
            layers.add(numbers.end)
        if tie == "head" and tied and "embedding" not in stored:
            layers |= set(numbers.starts)
        needs[name] = tuple(sorted(layers))
    return needs
