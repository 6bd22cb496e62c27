"""`family` names the table for a checkpoint whose config does not."""

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

import dask_weights as dw
from dask_weights import plugins
from dask_weights.cli import weights
from tests.support.checkpoints import assert_shards, llama, save
from tests.support.planning import holders, offering, planned


@pytest.fixture(params=["novel", None, "gpt2"])
def unknown(request, tmp_path):
    tensors, config = llama()
    save(tmp_path / "model", tensors, config | {"model_type": request.param})
    return tmp_path / "model", tensors


def test_the_named_family_cuts_the_model(unknown):
    folder, tensors = unknown
    with pytest.raises(dw.PlanError, match="with family"):
        dw.plan(folder, tp=2, device="cpu")
    assert dw.plan(folder, tp=2, family="llama", device="cpu").family == "llama"
    shards = [dw.load_rank(folder, rank, tp=2, pp=2, family="llama", device="cpu") for rank in range(4)]
    assert_shards(shards, tensors, tp=2, pp=2)


def test_a_cluster_loads_and_reloads_with_it(client, tmp_path):
    tensors, config = llama()
    save(tmp_path, tensors, config | {"model_type": "novel"})
    with dw.load(tmp_path, client=client, tp=2, family="llama", device="cpu") as model:
        model.reload(tmp_path)
        assert_shards(model.run(lambda shard: dict(shard)), tensors, tp=2)


def test_the_commands_take_it_and_a_store_is_aligned_to_its_cuts(unknown, tmp_path):
    def answer(*words):
        result = CliRunner().invoke(weights, [*map(str, words), "--family", "llama", "--json"])
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    assert answer("plan", unknown[0], "--tp", 2, "--device", "cpu")["family"] == "llama"
    answer("convert", unknown[0], tmp_path / "store")
    facts = answer("inspect", tmp_path / "store")
    assert facts["valid_tp"] == [1, 2, 4]
    chunks = {tensor["name"]: tensor["chunk_shape"] for tensor in facts["tensors"]}
    assert chunks["model.layers.0.self_attn.o_proj.weight"] == [32, 8]


def test_without_a_config_it_gives_the_stages_but_no_head_is_guessed():
    tensors = llama()[0]
    assignment = planned(tensors, {}, pp=2, family="llama")
    assert [holders(assignment, name) for name in ("model.embed_tokens.weight", "lm_head.weight")] == [
        [0],
        [1],
    ]
    with pytest.raises(dw.PlanError, match=r"no config\.json to count its heads"):
        planned(tensors, {}, tp=2, family="llama")


def test_without_a_config_an_embedding_stored_alone_may_be_the_head():
    assignment = planned(llama(tied=True)[0], {}, pp=2, family="llama")
    assert holders(assignment, "model.embed_tokens.weight") == [0, 1]


def test_a_family_is_named_by_any_of_its_types():
    assert planned(*llama(), family="gemma3_text").family == "gemma3"


def test_a_wrong_family_is_refused():
    with pytest.raises(dw.ConfigError, match=r"Unknown family 'lama'\. Did you mean 'llama'"):
        planned(*llama(), family="lama")
    with pytest.raises(dw.PlanError, match=r"not named as the 'gpt2' family names them.*'h\.0\.'"):
        planned(*llama(), family="gpt2")


def test_a_plugin_for_a_type_that_became_built_in_is_still_used():
    own = replace(plugins.catalog().architectures["llama"], name="mine", model_types=["granite"])
    tensors, config = llama()
    with plugins.registered(offering(architectures=[own])):
        assignment = planned(tensors, config | {"model_type": "granite"}, tp=2)
    assert (assignment.family, assignment.notes) == ("mine", ())
