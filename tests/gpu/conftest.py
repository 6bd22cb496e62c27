from tests.support.cupy_double import double, gpus  # noqa: F401
