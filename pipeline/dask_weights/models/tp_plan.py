"""Rules that a user gives in the form of transformers' `tp_plan`: {"layers.*.mlp.up_proj": "colwise"}."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches

from dask_weights.checkpoint.index import StoredTensor
from dask_weights.errors import ConfigError, PlanError
from dask_weights.models.cuts import Block
from dask_weights.models.layers import guess_tie
from dask_weights.models.patterns import Match, Patterns
from dask_weights.models.rules import WHOLE, Rule, Settings, Units


def _features(blocks: int) -> Callable[[int], tuple[Block, ...]]:
    def split(features: int) -> tuple[Block, ...]:
        if features % blocks:
            raise PlanError(f"its {features} features are not {blocks} equal blocks, as a packed style needs")
        return (
            Block(features // blocks, features // blocks, "features" + " a block" * (blocks > 1)),
        ) * blocks

    return split


_COLUMN, _ROW = Rule("output", _features(1)), Rule("input", _features(1))

# Styles that differ only in what they communicate cut their weights alike.
_STYLES = {
    style: rule
    for styles, rule in [
        ("colwise colwise_rep colwise_gather_output local_colwise unit_colwise", _COLUMN),
        ("rowwise rowwise_rep rowwise_split_input local_rowwise unit_rowwise", _ROW),
        ("packed_colwise", Rule("output", _features(2))),
        ("packed_rowwise local_packed_rowwise", Rule("input", _features(2))),
        ("embedding_rowwise", Rule("output", vocabulary=True)),
        ("embedding_colwise", Rule("along", _features(1), dim=1)),
        ("grouped_gemm", Rule("whole", stacked=True)),
        ("replicate replicated_with_grad_allreduce sequence_parallel mla_kv_a_proj ep_router", WHOLE),
    ]
    for style in styles.split()
}
# These wrap a module's forward pass and say nothing of the tensors below it.
_WRAPPING = ("gather", "local", "local_params", "all_reduce", "moe_tp_experts", "ep_dispatch_experts")
# Under the other styles the ranks join their features again, so a head may be split.
_BY_HEADS = ("colwise", "rowwise", "local_colwise", "local_rowwise")
_KV_MODULES = {"k_proj", "v_proj", "key", "value", "wk", "wv"}
_HEAD_MODULES = {"q_proj", "o_proj", "out_proj", "query", "wq", "wo"}


def _head_size(config: Settings) -> int:
    return config.get("head_dim") or config.hidden_size // config.num_attention_heads


_HEADS = Units("attention heads", "num_attention_heads", _head_size)
_KV_HEADS = Units(
    "KV heads", lambda c: c.get("num_key_value_heads", c.num_attention_heads), _head_size, repeat=True
)


def apply_tp_plan(
    tp_plan: Mapping[str, str],
    tensors: Mapping[str, StoredTensor],
    family_rules: Mapping[str, Match[Rule]],
    settings: Settings,
) -> dict[str, Match[Rule]]:
    """The rule of each tensor that the plan names. A pattern may leave out the base model's prefix."""
    _check_styles(tp_plan)
    patterns = Patterns((pattern, pattern) for pattern, style in tp_plan.items() if style not in _WRAPPING)
    rules, used = {}, set()
    fitted: dict[object, Rule] = {}
    for name, tensor in tensors.items():
        match = patterns.match(name) or patterns.match(name.partition(".")[2])
        if match is None:
            continue
        used.add(match.value)
        module, leaf = name.removesuffix(match.leaf).rstrip("."), match.leaf
        if not leaf and name.endswith((".weight", ".bias")):
            module, _, leaf = name.rpartition(".")
        known = family_rules.get(name)
        stack = tensor.shape[0] if not leaf and len(tensor.shape) == 3 else None
        key = (match.value, module.rpartition(".")[2], stack, id(known and known.value))
        if key not in fitted:
            fitted[key] = _fit(tp_plan[match.value], module, stack, known and known.value, settings)
        rules[name] = Match(fitted[key], leaf, known and known.expert)
    for pattern, style in tp_plan.items():
        # A tied head is in the plan but not in the files.
        absent_head = "*" not in pattern and guess_tie(pattern + ".weight") == "head"
        if pattern not in used and _STYLES.get(style, WHOLE) is not WHOLE and not absent_head:
            raise ConfigError(
                f"tp_plan's pattern {pattern!r} matches no tensor. Patterns are stored names with * for a "
                "number, such as 'layers.*.mlp.up_proj'. Correct it or leave it out."
            )
    return rules


def _check_styles(tp_plan: Mapping[str, str]) -> None:
    styles = [*_STYLES, *_WRAPPING]
    for pattern, style in tp_plan.items():
        if not isinstance(pattern, str) or not isinstance(style, str):
            raise ConfigError(f"tp_plan must map names to styles, both text, not {pattern!r} to {style!r}.")
        if style not in styles:
            close = get_close_matches(style, styles, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Styles: {', '.join(styles)}."
            raise ConfigError(f"tp_plan has the unknown style {style!r} for {pattern!r}. {hint}")


def _fit(style: str, module: str, stack: int | None, known: Rule | None, settings: Settings) -> Rule:
    """A style knows neither shapes nor heads; this adds what the tensor, the family and the config tell."""
    rule = _STYLES[style]
    if rule.stacked:
        return replace(rule, experts=stack or _expert_count)
    if rule.kind not in ("output", "input") or rule.vocabulary:
        return rule
    if stack:
        # As in transformers, the last two dims of stacked experts are [out, in].
        return replace(rule, kind="along", dim=1 if rule.kind == "output" else 2, experts=stack, stacked=True)
    tie = guess_tie(module + ".weight")
    if tie == "embedding":
        return _STYLES["embedding_rowwise" if rule.kind == "input" else "embedding_colwise"]
    if tie == "head" and rule is _COLUMN and not any(map(str.isdigit, module.split("."))):
        return _STYLES["embedding_rowwise"]
    last = module.rpartition(".")[2]
    if style.startswith("unit_"):
        rule = replace(rule, units=(_KV_HEADS if last in _KV_MODULES else _HEADS,))
    elif style in _BY_HEADS:
        rule = replace(rule, units=_heads_or_features(last, settings))
    return replace(rule, transposed=known.transposed, experts=known.experts) if known else rule


def _expert_count(settings: Settings) -> int:
    return settings.get("num_local_experts") or settings.get("n_routed_experts") or settings.num_experts


def _heads_or_features(module: str, settings: Settings) -> Callable[[int], tuple[Block, ...]]:
    """An attention projection keeps whole heads if the config counts them."""
    units = _KV_HEADS if module in _KV_MODULES else _HEADS if module in _HEAD_MODULES else None

    def split(features: int) -> tuple[Block, ...]:
        with suppress(PlanError):
            if units and (block := units.block(settings)).size == features:
                return (block,)
        return _features(1)(features)

    return split
