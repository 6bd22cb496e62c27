"""The benchmark's figures are only as true as the proxy's limits and counts."""

import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import pytest

from tests.support.proxy import fault_proxy
from tests.support.reading import DATA


def download(web):
    with urlopen(f"{web.url}/data") as answer:
        return answer.read()


@pytest.mark.parametrize(
    ("settings", "least"),
    [({"latency": 0.2}, 0.2), ({"connection_rate": 15e6}, 0.18), ({"link_rate": 30e6}, 0.28)],
)
def test_it_slows_and_counts(web, settings, least):
    web.proxy.configure(**settings)
    began = time.monotonic()
    with ThreadPoolExecutor(3) as pool:
        assert all(data == DATA for data in pool.map(download, [web] * 3))
    assert time.monotonic() - began >= least
    assert web.proxy.bytes_sent == 3 * len(DATA)


def test_random_faults_follow_their_seed(web):
    def damaged(seed):
        web.proxy.reset(failure_rate=0.5, faults=["flip"], seed=seed)
        return [download(web) != DATA for _ in range(8)]

    assert damaged(1) == damaged(1) != damaged(2)


def test_it_reaches_only_loopback():
    with pytest.raises(ValueError, match="only reaches"), fault_proxy("http://example.invalid:80"):
        pass
