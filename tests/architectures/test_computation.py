"""The ranks of every family compute what the whole model does."""

import pytest

import dask_weights as dw
from tests.support.family_models import MIXTURES, SAMPLES


def label(value):
    return ",".join(f"{axis}={size}" for axis, size in value.items()) if isinstance(value, dict) else None


# The samples have 8 heads and at most 2 KV heads, so at tp=4 the KV heads repeat.
@pytest.mark.parametrize("sample", SAMPLES)
def test_ranks_sum_to_the_whole_model(proof_of, sample):
    proof_of(sample).check(tp=4, pp=2)


@pytest.mark.parametrize("sample", ["phi3", "falcon-grouped", "gpt_bigcode-multi-query", "olmo2", "gpt_oss"])
def test_one_head_a_rank(proof_of, sample):
    proof_of(sample).check(tp=8)


@pytest.mark.parametrize("sample", ["t5", "bart", "whisper"])
def test_one_layer_a_stage(proof_of, sample):
    proof_of(sample).check(pp=5)


@pytest.mark.parametrize(
    "layout", [{"ep": 3}, {"tp": 4, "ep": 2}, {"tp": 2, "ep": 4, "dp": 2, "pp": 2}], ids=label
)
@pytest.mark.parametrize("sample", MIXTURES)
def test_spread_experts_sum_to_the_whole_model(proof_of, sample, layout):
    proof_of(sample).check(**layout)


@pytest.mark.parametrize("layout", [{"tp": 2, "ep": 2, "dp": 2}, {"ep": 2, "dp": 4}], ids=label)
@pytest.mark.parametrize("sample", ["mixtral", "gpt_oss"])
def test_each_group_of_replicas_has_all_experts(proof_of, sample, layout):
    proof_of(sample).check(**layout)


@pytest.mark.parametrize(
    ("sample", "layout"), [("falcon-grouped", {"tp": 4}), ("gpt_oss", {"tp": 4, "ep": 2})]
)
def test_a_converted_store_computes_the_same(proof_of, tmp_path, sample, layout):
    dw.convert(proof_of(sample).folder, tmp_path / "store")
    proof_of(sample).check(tmp_path / "store", **layout)
