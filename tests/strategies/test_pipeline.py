from itertools import combinations, pairwise

import pytest
from hypothesis import given, strategies as st

import dask_weights as dw
from tests.support.checkpoints import llama
from tests.support.planning import gpt2_shapes, holders, layers_by_rank, llama_shapes, planned, shaped

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def test_the_embedding_goes_first_and_the_norm_and_head_last():
    assignment = planned(*llama(), pp=2)
    assert layers_by_rank(assignment) == [[0, 1], [2, 3]]
    assert [holders(assignment, name) for name in (EMBEDDING, "model.norm.weight", HEAD)] == [[0], [1], [1]]


def test_a_tied_embedding_is_on_both_ends():
    assert holders(planned(*llama(tied=True), pp=3), EMBEDDING) == [0, 2]
    assert holders(planned(*llama(tied=True), tp=2, pp=2), EMBEDDING) == [0, 1, 2, 3]


def test_without_the_tie_flag_the_familys_default_decides():
    tensors, config = gpt2_shapes()
    assert holders(planned(tensors, config, pp=2), "wte.weight") == [0, 1]
    assert holders(planned(tensors, config, pp=2), "wpe.weight") == [0]
    assert holders(planned(tensors, config | {"tie_word_embeddings": False}, pp=2), "wte.weight") == [0]
    tensors, config = llama(tied=True)
    del config["tie_word_embeddings"]
    assert holders(planned(tensors, config, pp=2), EMBEDDING) == [0]


def test_a_tied_head_stored_alone_serves_as_the_embedding():
    tensors, config = llama(tied=True)
    tensors[HEAD] = tensors.pop(EMBEDDING)
    assert holders(planned(tensors, config, pp=3), HEAD) == [0, 2]


@pytest.mark.parametrize("model_type", ["llama", "novel"])
@pytest.mark.parametrize(("pp", "last"), [(2, [2, 3, 4]), (4, [3, 4])])
def test_a_next_token_layer_stays_with_the_last_layer(model_type, pp, last):
    tensors, config = llama(layers=5, vocab=8)
    config |= {"model_type": model_type, "num_hidden_layers": 4, "num_nextn_predict_layers": 1}
    assignment = planned(tensors, config, pp=pp, strategy_options={"stages": [4 // pp] * pp})
    assert layers_by_rank(assignment)[-1] == last
    assert layers_by_rank(planned(tensors, config, pp=pp))[-1][-2:] == [3, 4]
    assert not [note for note in assignment.notes if "layers" in note.split()]


def test_layers_that_disagree_with_the_config_are_noted():
    tensors, config = llama(layers=3)
    assert "gives 4 layers, but 3 are stored" in planned(tensors, config | {"num_hidden_layers": 4}).notes[0]


@given(st.data())
def test_no_split_has_an_emptier_fullest_stage(data):
    sizes = data.draw(st.lists(st.integers(1, 50), min_size=2, max_size=8))
    count, pp = len(sizes), data.draw(st.integers(2, min(4, len(sizes))))
    capacities = data.draw(st.lists(st.integers(1, 9), min_size=pp, max_size=pp))
    users = st.sets(st.integers(0, count - 1), min_size=1)
    needs = [({n}, size) for n, size in enumerate(sizes)]
    needs += data.draw(st.lists(st.tuples(users, st.integers(1, 99)), max_size=3))
    roles = [dw.Role(str(n), "uint8", (size,), None, tuple(sorted(by))) for n, (by, size) in enumerate(needs)]

    def fullest(edges):
        held = [sum(size for by, size in needs if by & set(range(*span))) for span in pairwise(edges)]
        return max(size / capacity for size, capacity in zip(held, capacities, strict=True))

    stages = dw.split_stages(roles, dw.Layout(pp=pp, capacities=tuple(capacities)))
    found = max(sum(r.nbytes for r in held) / room for held, room in zip(stages, capacities, strict=True))
    assert found == min(fullest((0, *inner, count)) for inner in combinations(range(1, count), pp - 1))


def test_a_stage_is_as_small_as_its_smallest_rank_in_any_replica():
    layout = dw.Layout(tp=2, pp=2, dp=2, capacities=(9, 9, 9, 9, 9, 3, 9, 9))
    assignment = planned(*llama(layers=8, vocab=8), layout=layout, tp=2, pp=2)
    assert [len(layers) for layers in layers_by_rank(assignment)] == [2, 2, 6, 6] * 2


def test_layers_are_spread_evenly_beside_a_stage_that_is_full_anyway():
    tensors, config = llama_shapes(14, 32, 4, 2, 64, vocab=100_000)
    assert [len(layers) for layers in layers_by_rank(planned(tensors, config, pp=5))] == [1, 4, 4, 4, 1]


def test_thousands_of_layers_are_split_evenly():
    roles = [dw.Role(str(n), "uint8", (1,), n, (n,)) for n in range(3003)]
    assert [len(stage) for stage in dw.split_stages(roles, dw.Layout(pp=7))] == [429] * 7


@pytest.mark.parametrize("stages", [[[0, 1], [1, 4]], [range(1), range(1, 4)], [1, 3]])
def test_a_user_can_give_the_stages(stages):
    assignment = planned(*llama(), tp=2, pp=2, strategy_options={"stages": stages})
    assert layers_by_rank(assignment) == [[0], [0], [1, 2, 3], [1, 2, 3]]


@pytest.mark.parametrize(
    "stages", [[[0, 1], [2, 4]], [[0, 3], [2, 4]], [[0, 0], [0, 4]], [[1, 2], [2, 4]], [2, 3], [4], []]
)
def test_stages_that_do_not_tile_the_layers_are_refused(stages):
    with pytest.raises(dw.PlanError, match="'stages'"):
        planned(*llama(), pp=2, strategy_options={"stages": stages})


def test_more_stages_than_layers_are_refused():
    with pytest.raises(dw.PlanError, match=r"it has 4 layers\.\nValid pp for this model: 1 to 4\."):
        planned(*llama(), pp=5)
    with pytest.raises(dw.PlanError, match=r"Valid pp for this model: 1\."):
        planned(shaped({"a": (2,), "b": ()}), {}, pp=2)
