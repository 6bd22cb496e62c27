"""The double of `cupy.cuda.driver`, whose errors are no CUDARuntimeErrors."""

from cuda_machine import CUDADriverError  # noqa: F401
