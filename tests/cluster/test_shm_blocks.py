"""Workers on one host pass blocks through shared memory, and a load survives it if they cannot."""

import gc

import dask
import numpy as np
import pytest
from distributed.protocol import deserialize, deserialize_bytes, serialize, serialize_bytes

import dask_weights as dw
from dask_weights.cluster.worker.shm_blocks import ShmBlockError, contents, new_shm_block
from dask_weights.planning.placement import Placement, share_memory
from tests.support.checkpoints import assert_shards
from tests.support.clusters import private_cluster
from tests.support.servers import http_server

VALUES = np.random.default_rng(0).integers(0, 256, (5 << 20) + 3, np.uint8)


def filled():
    block = new_shm_block(len(VALUES), "load")
    contents(block)[:] = VALUES
    return block


def sent(block):
    return serialize(block, context={"recipient": {}})


def test_a_receiver_keeps_the_bytes_and_passes_them_on_when_the_sender_has_let_go():
    first = filled()
    second = deserialize(*sent(first))
    del first
    gc.collect()
    assert (contents(deserialize(*sent(second))) == VALUES).all()


def test_a_block_that_has_gone_is_not_mistaken_for_the_next_with_its_descriptor():
    message = sent(filled())
    successor = filled()
    assert successor.descriptor == message[0]["sub-header"]["at"][1]
    with pytest.raises(ShmBlockError, match="that worker died"):
        contents(deserialize(*message))


def test_a_spilled_block_holds_its_bytes():
    data, *rest = deserialize_bytes(serialize_bytes((filled(), b"digest", 1)))
    assert isinstance(data, np.ndarray) and (data == VALUES).all() and rest == [b"digest", 1]


@pytest.mark.parametrize(
    ("places", "expected"),
    [("a1 a1 a1", True), ("a1 a1 a2", False), ("a1 b1", False), ("a a", False)],
)
def test_only_workers_of_one_host_and_process_space_are_near(places, expected):
    placements = [Placement("node", host=place[0], process_space=place[1:]) for place in places.split()]
    assert share_memory(placements) is expected


def test_blocks_stay_off_the_sockets_unless_that_is_turned_off_or_fails(medium, caplog):
    def sent_to_peers(dask_worker):
        log = dask_worker.transfer_outgoing_log
        return sum(log.pop()["compressed"] for _ in range(len(log)))

    def refuse_to_open():
        from dask_weights.cluster.worker import shm_blocks

        def refuse(*_):
            raise PermissionError

        shm_blocks.open_memfd = refuse

    root, tensors = medium
    size = sum(tensor.nbytes for tensor in tensors.values())
    with http_server(root) as server, private_cluster(3) as cluster:

        def load():
            with dw.load(f"{server.url}/model.zarr", dp=3, client=cluster.client) as model:
                traffic = sum(cluster.client.run(sent_to_peers).values())
                assert_shards(model.run(dict), tensors, kv_heads=4)
                cluster.client.run(sent_to_peers)
                return traffic, model.stats.bytes_from_peers

        traffic, from_peers = load()
        assert traffic < size / 100 and from_peers >= 2 * size
        with dask.config.set({"weights.fast-paths": False}):
            assert min(load()) >= 2 * size
        assert "reads what it lacks" not in caplog.text

        cluster.client.run(refuse_to_open)
        assert load()[1] == 0 and "reads what it lacks" in caplog.text
        assert cluster.await_clean() == {}
