import contextlib

import pytest

from tests.support.cupy_double import TWINS, cupy_double, double, gpus  # noqa: F401


@pytest.fixture(params=["host", *TWINS])
def device(request):
    """Each device that an arena can be on."""
    with cupy_double() if request.param == "double" else contextlib.nullcontext():
        yield "cpu" if request.param == "host" else "cuda"
