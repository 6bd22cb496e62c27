"""Loading onto the GPUs of worker processes. Both workers see every GPU, as under plain `dask worker`."""

import contextlib
import os
import subprocess
import sys
import threading
from collections import Counter
from types import SimpleNamespace

import dask
import numpy as np
import pytest
import torch
from distributed import Client, LocalCluster

import dask_weights as dw
from dask_weights.cluster.names import WORKER_PLUGIN
from dask_weights.memory.devices import visible_gpus
from tests.support.arenas import bits, eventually
from tests.support.checkpoints import llama, save
from tests.support.cupy_double import TWINS, cupy_double
from tests.support.halves import half_of
from tests.support.versions import stepped

# So that one real GPU is enough.
ON_GPU = {"device": "cuda", "ranks_per_device": 2}
NORM = "model.norm.weight"


@pytest.fixture(scope="module", params=TWINS)
def machine(request):
    with cupy_double(memory=16 << 20) if request.param == "double" else contextlib.nullcontext() as double:
        yield double


@pytest.fixture(scope="module")
def client(machine):
    options = {
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0", "dashboard": False},
    }
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def double(machine):
    return machine or pytest.skip("only the double's GPUs can be watched")


def contents(model):
    return model.run(lambda shard: {name: bits(array) for name, array in shard.items()})


def expected(tensors):
    return {name: bits(array) for name, array in tensors.items()}


def gpu_uuids(model):
    return model.run(lambda shard: visible_gpus()[shard[next(iter(shard))].data.device_id].uuid)


def test_cuts_and_casts_reach_each_gpu_through_tiny_staging(client, tiny):
    wide = {name: array.astype(np.float64) for name, array in tiny[1].items()}
    with dask.config.set({"weights.staging-bytes": 8192}):
        model = dw.load(tiny[0], client=client, tp=2, dtype="float64", **ON_GPU)
    with model:
        assert contents(model) == [expected(half_of(wide, rank)) for rank in range(2)]
        assert model.tensor_parallel_stats(rank=1).communication_time > 0


def test_two_workers_never_share_a_gpu_unasked(client, tiny):
    if len(visible_gpus()) < 2:
        pytest.skip("needs two GPUs")
    with dw.load(tiny[0], client=client, pp=2) as model:
        assert len(set(gpu_uuids(model))) == 2


def test_a_function_runs_with_its_ranks_gpu_current(client, tiny):
    def agrees(shard):
        import cupy

        return cupy.cuda.runtime.getDevice() == shard[NORM].data.device_id

    with dw.load(tiny[0], client=client, tp=2, **ON_GPU) as model:
        assert model.run(agrees) == [True, True]
        assert client.gather(model.submit(agrees)) == [True, True]


def test_several_ranks_share_one_gpu(client, tiny):
    dp = len(visible_gpus())
    if dp > 2:
        pytest.skip("needs at most two GPUs, as there are two workers")
    with dw.load(tiny[0], client=client, tp=2, dp=dp, **ON_GPU) as model:
        assert set(Counter(gpu_uuids(model)).values()) == {2}
        assert contents(model) == [expected(half_of(tiny[1], rank)) for rank in range(2)] * dp


def test_device_values_come_back_as_host_values(client, tiny):
    def values(shard):
        tensor = shard.to_torch()[NORM]
        return shard[NORM], {"deep": [SimpleNamespace(array=shard[NORM])]}, tensor, tensor.bfloat16()

    norm = tiny[1][NORM]
    with dw.load(tiny[0], client=client, pp=1, **ON_GPU) as model:
        [(array, nested, tensor, rounded)] = model.run(values)
        [kept] = model.submit(lambda shard: shard[NORM])
        assert client.submit(lambda array: type(array).__module__, kept).result() == "cupy"
    assert type(array) is type(nested["deep"][0].array) is np.ndarray
    assert bits(nested["deep"][0].array) == bits(array) == bits(norm)
    assert torch.equal(tensor, torch.from_numpy(norm))
    assert torch.equal(rounded, torch.from_numpy(norm).bfloat16())


def test_a_group_of_one_rank_runs_collectives(client, tiny, machine):
    """On NCCL, unless this is the double."""

    def work(shard):
        tensor = shard.to_torch()[NORM].clone()
        for group in (None, shard.groups.tensor, shard.groups.pipeline, shard.groups.data):
            torch.distributed.all_reduce(tensor, group=group)
        torch.distributed.barrier()
        return shard.groups.backend, str(shard.groups.world.bound_device_id), tensor

    with dw.load(tiny[0], client=client, pp=1, **ON_GPU) as model:
        [gpu] = model.run(lambda shard: shard[NORM].data.device_id)
        for _ in range(2):
            [(backend, device, tensor)] = model.run(work, process_group=True)
            assert (backend, device) == (("gloo", "None") if machine else ("nccl", f"cuda:{gpu}"))
            assert torch.equal(tensor, torch.from_numpy(tiny[1][NORM]))


def test_a_worker_answers_while_the_driver_is_slow_to_allocate_and_to_free(client, tiny, double):
    def slow_driver():
        from cupy.cuda import runtime
        from distributed import get_worker

        worker, answered = get_worker(), []

        def slowly(call):
            def wait_for_the_event_loop(*arguments):
                heard = threading.Event()
                worker.loop.add_callback(lambda: (store.release(["no such slot"]), heard.set()))
                answered.append((call.__name__, heard.wait(20)))
                setattr(runtime, call.__name__, call)
                return call(*arguments)

            return wait_for_the_event_loop

        store, worker.answered = worker.plugins[WORKER_PLUGIN], answered
        runtime.malloc, runtime.free = slowly(runtime.malloc), slowly(runtime.free)

    dw.load(tiny[0], client=client, tp=2, **ON_GPU).close()  # which installs the plugin
    eventually(lambda: double.used(0) == double.used(1) == 0)
    client.gather([client.submit(slow_driver, workers=[at], pure=False) for at in client.nthreads()])
    dw.load(tiny[0], client=client, tp=2, **ON_GPU).close()
    eventually(lambda: double.used(0) == double.used(1) == 0)
    answers = client.run(lambda dask_worker: dask_worker.answered)
    assert list(answers.values()) == [[("malloc", True), ("free", True)]] * 2


def test_too_few_gpus_are_refused_unless_ranks_may_share(client, tiny, double):
    with pytest.raises(dw.DeviceError, match="ranks_per_device"):
        dw.load(tiny[0], client=client, tp=2, pp=2, device="cuda")
    with dw.load(tiny[0], client=client, tp=2, pp=2, **ON_GPU) as model:
        assert sorted(gpu_uuids(model)) == sorted(double.uuids * 2)


def test_a_shard_larger_than_its_gpu_is_refused_up_front(client, double, tmp_path):
    save(tmp_path, {"weight": np.zeros(17 << 20, np.uint8)})
    with pytest.raises(dw.CapacityError, match="GPU"):
        dw.load(tmp_path, client=client, pp=1, device="cuda")


def test_closing_frees_the_gpus(client, tiny, double):
    with dw.load(tiny[0], client=client, tp=2, device="cuda"):
        assert double.used(0) and double.used(1)
    eventually(lambda: double.used(0) == double.used(1) == 0)


def test_arrays_kept_after_close_stay_right(client, tiny):
    with dw.load(tiny[0], client=client, pp=1, **ON_GPU) as model:
        model.run(lambda shard: setattr(os, "kept_by_test", shard[NORM]))
    kept = client.run(lambda: bits(vars(os).pop("kept_by_test")) if hasattr(os, "kept_by_test") else None)
    assert set(kept.values()) == {bits(tiny[1][NORM]), None}


def test_a_reload_keeps_every_address(client, tiny, tmp_path):
    def addresses(shard):
        return [array.data.ptr for array in shard.values()]

    newer, config = llama(seed=7)
    with dw.load(tiny[0], client=client, tp=2, **ON_GPU) as model:
        before = model.run(addresses)
        model.reload(save(tmp_path, newer, config))
        assert model.run(addresses) == before
        assert contents(model) == [expected(half_of(newer, rank)) for rank in range(2)]


def test_a_served_model_follows_patches_in_place(client, tiny, tmp_path):
    newer = stepped(tiny[1], 1)
    dw.convert(tiny[0], tmp_path / "v0", compress=True)
    dw.convert(newer, tmp_path / "v1", base=tmp_path / "v0")
    with dw.load(tmp_path / "v0", client=client, tp=2, **ON_GPU) as model:
        assert contents(model) == [expected(half_of(tiny[1], rank)) for rank in range(2)]
        model.reload(tmp_path / "v1")
        assert contents(model) == [expected(half_of(newer, rank)) for rank in range(2)]
        assert model.stats.bytes_patched and model.stats.bytes_transferred == model.stats.bytes_of_patches


def test_scaling_clones_a_replica_from_gpu_to_gpu(client, tiny):
    with dw.load(tiny[0], client=client, pp=1, **ON_GPU) as model:
        model.scale(2)
        assert model.run(lambda shard: shard.device) == ["cuda"] * 2
        assert contents(model) == [expected(tiny[1])] * 2


@pytest.mark.parametrize("share", [False, True])
def test_replicas_are_equal_whether_or_not_they_share_reads(client, tiny, share):
    with dw.load(tiny[0], client=client, pp=1, dp=2, share=share, **ON_GPU) as model:
        assert contents(model) == [expected(tiny[1])] * 2


def test_another_process_attaches_and_outlasts_the_unload(client, tiny):
    code = """
import sys, dask_weights as dw
array = dw.attach("on-gpu", rank=1, scheduler=sys.argv[1])["lm_head.weight"]
print(type(array).__module__, flush=True)
sys.stdin.readline()
print(array.get().tobytes().hex())
"""
    address = client.scheduler.address
    dw.load(tiny[0], client=client, name="on-gpu", tp=2, **ON_GPU)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code, address], **pipes) as child:
        attached = child.stdout.readline()
        dw.unload("on-gpu", scheduler=address)
        seen, _ = child.communicate("\n")
    assert attached == "cupy\n"
    assert bytes.fromhex(seen) == bits(tiny[1]["lm_head.weight"][48:])


def test_each_worker_has_touched_only_gpus_that_it_was_given(client, tiny, double):
    with dw.load(tiny[0], client=client, tp=2, device="cuda") as model:
        places = model.run(lambda shard: (os.getpid(), shard[NORM].data.device_id))
    assert [double.contexts(pid) for pid, _ in places] == [[gpu] for _, gpu in places]
