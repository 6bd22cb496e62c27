import gc
import subprocess
import sys

import pytest

import dask_weights as dw
from tests.support.checkpoints import assert_shards, llama, save


@pytest.fixture
def address(client):
    yield client.scheduler.address
    for model in dw.resident_models(client=client):
        dw.unload(model["name"], client=client)


def test_a_named_model_outlives_its_client_until_it_is_unloaded(tiny, address):
    dw.load(tiny[0], tp=2, name="chat", scheduler=address).close()

    [listed] = dw.resident_models(scheduler=address)
    assert (listed["name"], listed["state"], listed["layout"]["tp"]) == ("chat", "ready", 2)
    shards = [dw.attach("chat", rank=rank, scheduler=address) for rank in (0, 1)]
    with pytest.raises(ValueError, match="read-only"):
        shards[0]["lm_head.weight"][0] = 0

    dw.unload("chat", scheduler=address)

    assert_shards(shards, tiny[1], tp=2)
    assert dw.resident_models(scheduler=address) == []
    with pytest.raises(dw.ModelStateError, match="No model named 'chat'"):
        dw.attach("chat", rank=0, scheduler=address)


def test_a_name_is_taken_once_and_ranks_are_checked(tiny, address):
    with dw.load(tiny[0], tp=2, name="chat", scheduler=address) as model:
        with pytest.raises(dw.ModelStateError, match="named 'chat' exists"):
            dw.load(tiny[0], name="chat", scheduler=address)
        with pytest.raises(dw.ModelStateError, match="ranks 0 to 1, not 2"):
            dw.attach("chat", rank=2, scheduler=address)
        assert model.run(len) == [39, 39]
        dw.unload("chat", scheduler=address)
        with pytest.raises(dw.ModelStateError, match="unloaded"):
            model.run(len)


def test_a_reload_is_refused_while_a_process_is_attached_and_not_after_it_crashed(tiny, address, tmp_path):
    tensors, config = llama(seed=1)
    save(tmp_path, tensors, config)
    code = f"import dask_weights as dw; shard = dw.attach('chat', 1, scheduler={address!r})"
    code += "; print(len(shard), flush=True); input()"
    with dw.load(tiny[0], tp=2, name="chat", scheduler=address) as model:
        with subprocess.Popen(
            [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as user:
            assert user.stdout.readline() == b"39\n"
            with pytest.raises(dw.ModelStateError, match="attached"):
                model.reload(tmp_path)
            assert_shards([dw.attach("chat", rank, scheduler=address) for rank in (0, 1)], tiny[1], tp=2)
            gc.collect()
            user.kill()
        model.reload(tmp_path)
        assert_shards([dw.attach("chat", rank, scheduler=address) for rank in (0, 1)], tensors, tp=2)


def test_attaching_with_no_rank_says_which_it_took(tiny, address, caplog, monkeypatch):
    with dw.load(tiny[0], tp=2, name="chat", scheduler=address):
        dw.attach("chat", 0, scheduler=address)
        monkeypatch.setenv("RANK", "1")
        assert (dw.attach("chat", scheduler=address).rank, caplog.messages) == (1, [])
        monkeypatch.setenv("RANK", "2")
        with pytest.raises(dw.ModelStateError, match="No rank was given, so the RANK variable chose"):
            dw.attach("chat", scheduler=address)
        monkeypatch.delenv("RANK")
        assert dw.attach("chat", scheduler=address).rank == 0
    assert "has 2 ranks and none was named, so this is rank 0, which holds only a part" in caplog.text
