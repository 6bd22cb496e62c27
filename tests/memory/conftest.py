import contextlib

import pytest

from dask_weights.memory.devices import visible_gpus
from tests.support.cupy_double import TWINS, cupy_double, double, gpus  # noqa: F401


@pytest.fixture(params=["host", *TWINS])
def device(request):
    """Each device that an arena can be on."""
    if request.param == "real" and not visible_gpus():
        pytest.skip("needs an NVIDIA GPU and CuPy")
    with cupy_double() if request.param == "double" else contextlib.nullcontext():
        yield "cpu" if request.param == "host" else "cuda"
