"""Loaded shards, run as a tensor- and pipeline-parallel model on real workers, against transformers."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import dask_weights as dw
from tests.support.transformers_models import saved

WORKFLOWS = Path(__file__).parents[2] / "workflows"
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def forward():
    """The forward pass, under a name that no worker can import."""
    spec = importlib.util.spec_from_file_location("not_on_the_workers", WORKFLOWS / "parallel_forward.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def reference(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)


def greedy(model, prompt, count):
    tokens = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=count)
    return tokens[0, len(prompt) :].tolist()


def assert_logits(model, forward, expected, tokens):
    results = model.run(forward.logits, tokens, process_group=True)
    last_stage = [result for result in results if result is not None]
    assert len(last_stage) > 1
    for logits in last_stage:
        np.testing.assert_allclose(logits, expected(torch.tensor([tokens])).logits[0], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(("family", "tp", "pp"), [("gpt2", 2, 2), ("llama", 4, 1)])
def test_small_models_with_biases_and_an_odd_vocabulary(tmp_path, client, forward, family, tp, pp):
    biases = {"attention_bias": True, "mlp_bias": True} if family == "llama" else {}
    expected = reference(saved(tmp_path, family, **biases))
    prompt = [100, 3, 50, 51, 26, 77]
    with dw.load(tmp_path, client=client, tp=tp, pp=pp) as model:
        assert_logits(model, forward, expected, prompt)
        tokens = model.run(forward.generate, prompt, 4, [2], process_group=True)
    assert tokens == [greedy(expected, prompt, 4)] * 4


@pytest.mark.hub
def test_gpt2_from_a_store_gives_transformers_logits(tmp_path, client, forward):
    tokens = AutoTokenizer.from_pretrained(GPT2)("Weights on a worker are worth nothing until<|endoftext|>")
    dw.convert(f"hf://{GPT2}", tmp_path / "gpt2.zarr")
    with dw.load(tmp_path / "gpt2.zarr", client=client, tp=2, pp=2) as model:
        assert_logits(model, forward, reference(GPT2), tokens["input_ids"])


@pytest.fixture(scope="module")
def smol():
    return reference(SMOL)


@pytest.mark.hub
def test_smollm2_gives_transformers_logits(client, forward, smol):
    tokens = AutoTokenizer.from_pretrained(SMOL)("Weights on a worker are worth nothing until")["input_ids"]
    with dw.load(f"hf://{SMOL}", client=client, tp=3, dtype="float32") as model:
        assert_logits(model, forward, smol, [*tokens, 20000, 49151])


@pytest.mark.hub
def test_the_generate_workflow_gives_transformers_greedy_tokens(tmp_path, smol):
    command = [
        sys.executable,
        WORKFLOWS / "generate.py",
        "Why is the sky blue?",
        "--max-new-tokens=6",
        "--json",
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stderr
    output = json.loads(result.stdout)
    assert "Why is the sky blue?" in AutoTokenizer.from_pretrained(SMOL).decode(output["prompt"])
    assert output["tokens"] == greedy(smol, output["prompt"], 6)
