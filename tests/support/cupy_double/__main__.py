"""Run a command with one GPU of the double: python -m tests.support.cupy_double COMMAND..."""

import subprocess
import sys

from tests.support.cupy_double import cupy_double

with cupy_double(gpus=1, memory=1 << 30):
    sys.exit(subprocess.call(sys.argv[1:]))
