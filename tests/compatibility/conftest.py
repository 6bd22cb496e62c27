import pytest
from distributed import Client, LocalCluster


@pytest.fixture(scope="package")
def served():
    """A client of a cluster of its own, which serves the dashboard and remembers only these tests' loads."""
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster, set_as_default=False) as client:
        yield client
