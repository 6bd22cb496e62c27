"""Compressed stores, patches and `dw.save` on a GPU."""

import ml_dtypes
import numpy as np
import pytest

import dask_weights as dw
from tests.support.arenas import bits
from tests.support.versions import publish, stepped

WEIGHTS = {
    "wide": np.random.default_rng(0).normal(size=(1500, 1024)).astype(ml_dtypes.bfloat16),
    "norm": np.arange(7, dtype=np.float32),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A folder with the compressed store v0, and the patches v1 and v2; and each one's tensors."""
    folder = tmp_path_factory.mktemp("run")
    return folder, publish(folder, WEIGHTS, 2, compress=True)


def contents(arrays):
    return {name: bits(array) for name, array in arrays.items()}


def checks(shard):
    return dict(shard.stats.rows())["On the GPU"]


@pytest.mark.parametrize("version", [0, 2])
def test_a_compressed_store_and_a_chain_of_patches_load_from_nothing(gpus, run, version):
    folder, versions = run
    shard = dw.load_rank(folder / f"v{version}", device="cuda")
    assert contents(shard) == contents(versions[version])
    assert shard.stats.bytes_compressed < shard.stats.bytes_decompressed
    assert shard.stats.verified and shard.stats.bytes_checked_on_gpu == 0
    assert checks(shard) == "2.93 MiB checked on the host on its way, and not in the GPU's memory"


def test_patches_are_applied_in_place_and_the_result_is_read_back_and_checked(gpus, run):
    folder, versions = run
    held = dict(dw.load_rank(folder / "v0", device="cuda"))
    shard = dw.load_rank(folder / "v2", into=held)
    assert contents(held) == contents(versions[2])
    assert shard.stats.bytes_patched >= WEIGHTS["wide"].nbytes
    assert shard.stats.bytes_checked_on_gpu == shard.stats.bytes_patched
    assert checks(shard).startswith("2.93 MiB read back and checked")


def test_cast_weights_take_patches_and_are_checked_on_the_gpu(gpus, run):
    folder, versions = run
    held = {"wide": dw.load_rank(folder / "v0", device="cuda", dtype="float32")["wide"]}
    stats = dw.load_rank(folder / "v1", into=held).stats
    assert bits(held["wide"]) == bits(versions[1]["wide"].astype(np.float32))
    assert stats.bytes_patched == stats.bytes_checked_on_gpu == held["wide"].nbytes
    assert stats.bytes_verified_by_derived_digests == held["wide"].nbytes


def test_wrong_bytes_on_the_gpu_are_found_and_replaced(gpus, run):
    folder, versions = run
    held = dict(dw.load_rank(folder / "v0", device="cuda"))
    held["wide"][700].set(np.zeros(1024, ml_dtypes.bfloat16))
    stats = dw.load_rank(folder / "v1", into=held).stats
    assert contents(held) == contents(versions[1])
    assert 0 < stats.bytes_checked_on_gpu < WEIGHTS["wide"].nbytes


def test_only_the_changed_elements_go_to_the_gpu(double, run):
    held = {"wide": dw.load_rank(run[0] / "v0", device="cuda")["wide"]}
    double.here.calls.clear()
    dw.load_rank(run[0] / "v1", into=held)
    assert double.here.calls["launchKernel"] and not double.here.calls["upload"]


def test_a_load_on_the_host_says_nothing_of_a_gpu(run):
    assert "On the GPU" not in dict(dw.load_rank(run[0] / "v0", device="cpu").stats.rows())


def test_cupy_arrays_and_a_shard_are_saved_whole_and_as_patches(gpus, run, tmp_path):
    import cupy

    first = dw.save(dw.load_rank(run[0] / "v0", device="cuda"), tmp_path / "first", keep=True)
    newer = stepped(WEIGHTS, 5)
    step = dw.save(
        {name: cupy.asarray(array) for name, array in newer.items()}, tmp_path / "next", base=first
    )
    assert step.stored_bytes < step.nbytes / 20
    for name, tensors in {"first": WEIGHTS, "next": newer}.items():
        assert contents(dw.load_rank(tmp_path / name, device="cpu")) == contents(tensors)


@pytest.mark.gpu
def test_a_trainer_on_nccl_saves_its_dtensors(tmp_path):
    """torch's own CUDA tensors have no double."""
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    device = torch.device("cuda", 0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
    try:
        weight = torch.randn(512, 256, device=device)
        state = {"weight": distribute_tensor(weight.clone(), init_device_mesh("cuda", (1,)), [Shard(0)])}
        first = dw.save(state, tmp_path / "first", dtype="bfloat16", keep=True)
        state["weight"].to_local()[3, 5] = weight[3, 5] = 42
        dw.save(state, tmp_path / "next", base=first)
    finally:
        dist.destroy_process_group()
    assert torch.equal(dw.load_rank(tmp_path / "next", device="cuda").to_torch()["weight"], weight.bfloat16())
