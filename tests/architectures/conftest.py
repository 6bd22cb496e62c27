import functools
import json

import pytest
from safetensors.numpy import load_file


@pytest.fixture(autouse=True)
def one_thread():
    """On tensors this small, more threads only spin."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def proof_of(tmp_path_factory):
    """The proof for a sample or a model type. Its `.folder` is what transformers saved; do not change it."""
    from tests.support.family_models import SAMPLES
    from tests.support.family_proof import Proof
    from tests.support.family_types import small

    @functools.cache
    def proof(name):
        folder = tmp_path_factory.mktemp(name)
        return Proof((SAMPLES.get(name) or small(name)).save(folder), folder)

    return proof


@pytest.fixture
def stored(proof_of):
    """A sample's tensors and config as transformers saved them, free to change."""

    def stored(sample):
        folder = proof_of(sample).folder
        return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())

    return stored
