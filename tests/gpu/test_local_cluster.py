"""The cluster that a load starts for itself on a host with GPUs."""

import pytest

import dask_weights as dw
from dask_weights.memory.devices import visible_gpus
from tests.support.cupy_double import cupy_double


def test_each_gpu_gets_a_worker_even_if_cuda_was_used_before(gpus, tiny):
    import cupy

    cupy.zeros(1)
    with dw.load(tiny[0], pp=1, dp=len(gpus)) as model:
        places = model.run(lambda shard: (shard["lm_head.weight"].data.device_id, visible_gpus()[0].uuid))
        seen = model.run(lambda shard: len(visible_gpus()))
    assert sorted(places) == sorted((0, gpu.uuid) for gpu in gpus)
    assert seen == [len(gpus)] * len(gpus)  # as under dask-cuda: all of them, with the worker's own first


def test_with_too_few_gpus_auto_uses_host_memory_and_says_so(tiny):
    with cupy_double(gpus=1) as double, dw.load(tiny[0], tp=2) as model:
        assert model.run(lambda shard: shard.device) == ["cpu", "cpu"]
        assert "Using host memory: there are 2 ranks but 1 GPU" in model.plan.summary()
        assert not list(double.folder.glob("context-*"))
        assert not double.here.started


def test_with_too_few_gpus_cuda_is_refused(tiny):
    with cupy_double(gpus=1), pytest.raises(dw.DeviceError, match="ranks_per_device"):
        dw.load(tiny[0], tp=2, device="cuda")
