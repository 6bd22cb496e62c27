"""`dw.open` and `dw.from_pretrained` on a GPU."""

import ml_dtypes
import numpy as np
import pytest

import dask_weights as dw
from tests.support.arenas import bits
from tests.support.checkpoints import save
from tests.support.cupy_double import cupy_double

HEAD = "lm_head.weight"
INDEXES = [np.s_[...], np.s_[3:9, 8:], np.s_[5], np.s_[5, 7], np.s_[None, ::-1, 2::5], np.s_[4:4]]


def test_indexes_and_reads_give_cupy_arrays(gpus, tiny_store):
    import cupy

    store, tensors = tiny_store
    with dw.open(store, device="cuda") as checkpoint:
        for index in INDEXES:
            found, wanted = checkpoint[HEAD][index], tensors[HEAD][index]
            assert isinstance(found, cupy.ndarray)
            assert (found.shape, found.dtype, bits(found)) == (wanted.shape, wanted.dtype, wanted.tobytes())
        streamed = checkpoint.stream(list(tensors), budget="16KiB")
        assert [array.get().tobytes() for array in streamed] == list(map(bits, tensors.values()))
        np.testing.assert_array_equal(checkpoint[HEAD], tensors[HEAD])
        np.testing.assert_array_equal(checkpoint[HEAD].to_dask().compute(scheduler="sync"), tensors[HEAD])


def test_float8_is_bytes_and_a_cast_is_made(gpus, tmp_path):
    patterns = np.arange(256, dtype=np.uint8)
    save(tmp_path, {"small": patterns.view(ml_dtypes.float8_e4m3fn), "wide": patterns.astype(np.float32)})
    with dw.open(tmp_path, device="cuda", dtype="bfloat16") as checkpoint:
        for index in np.s_[:, ::3]:
            assert checkpoint["small"][index].get().tolist() == patterns[index].tolist()
            assert bits(checkpoint["wide"][index]) == bits(patterns[index].astype(ml_dtypes.bfloat16))


def test_memory_is_pinned_once_and_let_go_on_closing(double, tiny):
    with dw.open(tiny[0], device="cuda") as checkpoint:
        for _ in range(3):
            checkpoint[HEAD][...]
        assert double.here.calls["hostAlloc"] == 1
    assert double.here.pinned == 0


def test_no_gpu_and_a_full_one_are_device_errors(tiny):
    with cupy_double(gpus=0), pytest.raises(dw.DeviceError, match="no usable GPU"):
        dw.open(tiny[0], device="cuda")
    with cupy_double(memory=1000), pytest.raises(dw.DeviceError, match="GPU 0 is full"):
        dw.open(tiny[0], device="cuda").read([HEAD])


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "dtype"), [("llama", "bfloat16"), ("mixtral", "float32")])
def test_from_pretrained_fills_a_model_on_the_gpu(tmp_path, kind, dtype):
    """torch's own CUDA tensors have no double."""
    transformers = pytest.importorskip("transformers", minversion="5.20")
    import torch

    from tests.support.transformers_models import saved

    expected = transformers.AutoModelForCausalLM.from_pretrained(saved(tmp_path, kind), dtype=dtype)
    with dw.open(tmp_path) as checkpoint:
        model = dw.from_pretrained(checkpoint, device_map="cuda", dtype=dtype)
        assert "upload" in checkpoint.stats.phase_seconds
    assert all(parameter.is_cuda for parameter in model.parameters())
    torch.testing.assert_close(model.cpu().state_dict(), expected.state_dict(), rtol=0, atol=0)
