"""Runs at the start of every process that has this folder on PYTHONPATH."""

import cuda_driver

cuda_driver.install()
