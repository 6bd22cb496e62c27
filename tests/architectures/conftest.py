import functools

import pytest


@pytest.fixture(scope="session")
def proof_of(tmp_path_factory):
    """The proof for a sample, by name. Its `.folder` is what transformers saved; do not change it."""
    import torch

    from tests.support.family_models import SAMPLES
    from tests.support.family_proof import Proof

    @functools.cache
    def proof(name):
        folder = tmp_path_factory.mktemp(name)
        return Proof(SAMPLES[name].save(folder), folder)

    # On tensors this small, more threads only spin.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield proof
    torch.set_num_threads(threads)
