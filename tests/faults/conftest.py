import pytest

from tests.support.clusters import private_cluster, slow_link, small_steps


@pytest.fixture(autouse=True)
def _small_steps():
    with small_steps():
        yield


@pytest.fixture(scope="module")
def unharmed():
    with private_cluster(3) as cluster:
        yield cluster


@pytest.fixture
def cluster(unharmed):
    """Three workers that a module's tests share, and on which each must leave nothing behind."""
    yield unharmed
    assert unharmed.await_clean() == {}


@pytest.fixture
def link(medium):
    """The medium model's folder behind a slow proxy."""
    with slow_link(medium[0]) as proxy:
        yield proxy
