import itertools
from dataclasses import replace

import pytest

import dask_weights as dw
from dask_weights import plugins, testing
from tests.support.checkpoints import llama
from tests.support.planning import gpt2_shapes, offering, planned, shaped


@pytest.mark.parametrize("name", ["pipeline", "tensor", "hybrid", "expert"])
def test_built_in_strategies_conform(name):
    assert max(layout.group_size for layout in testing.check_strategy(name)) >= 4


def spoiling(change):
    """The tensor strategy, with `change` applied to rank 1's slices of fused or cut tensors."""

    tensor = plugins.catalog().strategies["tensor"]

    def assign(roles, layout, options):
        for piece in tensor.assign(roles, layout, {"pad_vocab_to": None}, range(layout.tp)):
            yield from change(piece) if piece.rank == 1 and piece.is_cut else [piece]

    return dw.Strategy("spoilt", ["tp"], assign)


def moved(piece, by):
    box, offset = piece.parts[0]
    return [replace(piece, parts=(dw.Part(((box[0][0] + by, box[0][1] + by), *box[1:]), offset),))]


FAULTS = {
    "dropped .* elements": lambda piece: [],
    "dropped 32 of the": lambda piece: moved(piece, -1),
    "overran .* not inside the stored shape": lambda piece: moved(piece, 1),
    "overran .* does not fit": lambda piece: [replace(piece, shape=(1, *piece.shape[1:]))],
    "parts that overlap": lambda piece: [replace(piece, parts=piece.parts * 2)],
    "two slices of": lambda piece: [piece, piece],
    "to rank 9": lambda piece: [replace(piece, rank=9)],
    "does not have": lambda piece: [replace(piece, name="other")],
    "changed the dtype": lambda piece: [replace(piece, dtype="int8")],
    "where a TensorSlice belongs": lambda piece: [piece.name],
    "failed: ZeroDivisionError": lambda piece: 1 / 0,
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_strategy_is_caught_by_the_core_and_by_the_check(message):
    strategy = spoiling(FAULTS[message])
    with pytest.raises(dw.PluginError, match=f"Strategy 'spoilt' .*{message}"):
        testing.check_strategy(strategy)
    with plugins.registered(offering(strategies=[strategy])), pytest.raises(dw.PluginError, match=message):
        planned(*llama(), strategy="spoilt", tp=2)


def test_distinct_boxes_written_to_one_place_are_caught():
    strategy = spoiling(
        lambda p: [replace(p, parts=tuple(dw.Part(box, (0,) * len(box)) for box, _ in p.parts))]
    )
    with pytest.raises(dw.PluginError, match="qkv on rank 1 parts that overlap"):
        testing.check_strategy(strategy)


def test_each_replica_of_an_expert_group_needs_all_but_the_experts():
    lazy = dw.Strategy("lazy", ["ep"], lambda roles, layout, options: [role.slice(0) for role in roles])
    with pytest.raises(dw.PluginError, match="dropped embedding: none of ranks 1 to 1"):
        testing.check_strategy(lazy)


def test_a_strategy_must_be_pure_and_of_some_use():
    calls = itertools.count()

    def drifting(roles, layout, options):
        rank = next(calls) % layout.pp
        return [role.slice(rank) for role in roles]

    def refusing(roles, layout, options):
        raise dw.PlanError("No.")

    with pytest.raises(dw.PluginError, match="other slices when asked again"):
        testing.check_strategy(dw.Strategy("drifting", ["pp"], drifting))
    with pytest.raises(dw.PluginError, match="refused every layout"):
        testing.check_strategy(dw.Strategy("refusing", ["pp"], refusing))


def test_the_check_of_a_family_names_what_its_rules_miss():
    tensors, config = gpt2_shapes()
    assert testing.check_architecture("gpt2", tensors, config) == [1, 2, 4]
    with pytest.raises(dw.PluginError, match=r"h\.0\.gate\.weight: no rule"):
        testing.check_architecture("gpt2", tensors | shaped({"h.0.gate.weight": (2,)}), config)
    with pytest.raises(dw.PluginError, match="taken for 'gpt2', not 'llama'"):
        testing.check_architecture("llama", tensors, config)


@pytest.mark.parametrize("message", [message for message in FAULTS if "dropped" not in message])
def test_the_slices_of_a_rank_that_is_planned_alone_are_checked(message):
    strategy = spoiling(FAULTS[message])

    def assign(roles, layout, options, ranks):
        return [piece for piece in strategy.assign(roles, layout, options) if getattr(piece, "rank", 1)]

    narrow = dw.Strategy("spoilt", ["tp"], assign, takes_ranks=True)
    with plugins.registered(offering(strategies=[narrow])), pytest.raises(dw.PluginError, match=message):
        planned(*llama(), strategy="spoilt", tp=2, only=1)


def test_a_strategy_that_takes_no_ranks_is_checked_whole_even_for_one_rank():
    strategy = spoiling(FAULTS["dropped .* elements"])
    with plugins.registered(offering(strategies=[strategy])), pytest.raises(dw.PluginError, match="dropped"):
        planned(*llama(), strategy="spoilt", tp=2, only=0)


def test_a_rank_must_get_the_same_slices_alone():
    def dealing(roles, layout, options, ranks):
        return [role.slice(ranks[position % len(ranks)]) for position, role in enumerate(roles)]

    with pytest.raises(dw.PluginError, match="rank 0 other slices when asked for it alone"):
        testing.check_strategy(dw.Strategy("dealing", ["pp"], dealing, takes_ranks=True))
