"""A connection that fails or breaks leaves no thread, and no client for the garbage collector to close."""

import gc
import socket
import threading

import dask.config
import pytest
from distributed import Client

import dask_weights as dw
from tests.support.clusters import private_cluster, wait_until


def open_clients():
    return {id(it) for it in gc.get_objects() if type(it) is Client and it.status != "closed"}


@pytest.fixture
def leftovers():
    gc.collect()
    gc.disable()
    threads, clients = set(threading.enumerate()), open_clients()
    yield lambda: (
        [thread for thread in set(threading.enumerate()) - threads if thread.name == "IO loop"],
        open_clients() - clients,
    )
    gc.enable()


@pytest.mark.parametrize("protocol", ["tcp", "tls", "unheard-of"])
def test_a_scheduler_that_cannot_be_reached(tiny, leftovers, protocol):
    with socket.socket() as deaf, dask.config.set({"distributed.comm.timeouts.connect": "200ms"}):
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(dw.ClusterError, match="Cannot reach"):
            dw.load(tiny[0], scheduler=f"{protocol}://127.0.0.1:{deaf.getsockname()[1]}")
    assert leftovers() == ([], set())


def test_a_scheduler_that_dies_before_the_model_is_closed(tiny, leftovers):
    with dask.config.set({"distributed.comm.timeouts.connect": "2s"}), private_cluster(1) as cluster:
        loading, where = dw.WeightLoadingConfig(tiny[0]), dw.DistributedConfig(scheduler=cluster.address)
        with dw.DistributedWeightLoader(loading, where) as loader:
            loader.load()
            cluster.scheduler.kill()
            wait_until(lambda: loader.client.status == "closed")
    assert leftovers() == ([], set())
