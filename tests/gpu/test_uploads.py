"""The copies that are worked out ahead of a load, against NumPy's own indexing."""

import dask
import numpy as np
import pytest

import dask_weights as dw
from tests.support.arenas import bits, noise
from tests.support.checkpoints import llama, save

SHAPES = [(), (1,), (37,), (9, 1), (1, 9), (700, 600), (5, 260, 310), (3, 1, 4, 6), (0, 4)]
TENSORS = {f"t{at}": noise(["int32", "int16"][at % 2], shape, at) for at, shape in enumerate(SHAPES)}


@pytest.fixture(scope="module", params=["safetensors", "store"])
def source(request, tmp_path_factory):
    folder = save(tmp_path_factory.mktemp("uploads"), TENSORS)
    if request.param == "store":
        dw.convert(folder, folder := tmp_path_factory.mktemp("store") / "model.zarr")
    return folder


def random_request(random, name):
    """A box, an array with a margin, and how to view the box's place in it: cut, stepped or transposed."""
    box = [
        sorted(random.integers(0, n + 1, 2).tolist()) if random.random() < 0.5 else (0, n)
        for n in TENSORS[name].shape
    ]
    steps = random.choice([1, 1, 1, 1, 1, 2, -1], len(box)).tolist()
    margins = random.choice([0, 0, 3], len(box)).tolist()
    sizes = [(stop - start) * abs(step) for (start, stop), step in zip(box, steps, strict=True)]
    shape, transposed = [a + b for a, b in zip(sizes, margins, strict=True)], random.random() < 0.15

    def view(array):
        inner = (array.T if transposed else array)[*[slice(margin, None) for margin in margins], ...]
        return inner[*[slice(None, None, step) for step in steps], ...]

    return box, np.zeros(shape[::-1] if transposed else shape, TENSORS[name].dtype), view


@pytest.mark.parametrize("staging", ["64KiB", "256MiB"])
def test_any_box_reaches_any_view_and_nothing_beside_it(gpus, source, staging):
    import cupy

    random = np.random.default_rng(len(staging))
    drawn = [(name, *random_request(random, name)) for name in list(TENSORS) * 6]
    arrays = [cupy.asarray(host) for _, _, host, _ in drawn]
    with dask.config.set({"weights.staging-bytes": staging}), dw.open(source) as checkpoint:
        checkpoint.read(
            [(name, box, view(on)) for (name, box, _, view), on in zip(drawn, arrays, strict=True)]
        )
    for (name, box, host, view), array in zip(drawn, arrays, strict=True):
        view(host)[...] = TENSORS[name][*[slice(*span) for span in box], ...]
        assert bits(array) == bits(host), (name, box)


def test_one_buffer_and_one_event_carry_many_tensors(double, tmp_path):
    tensors, config = llama()
    shard = dw.load_rank(save(tmp_path, tensors, config), device="cuda")
    assert all(bits(shard[name]) == bits(array) for name, array in tensors.items())
    assert double.here.calls["eventRecord"] == 1
