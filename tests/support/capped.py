"""Runs a function in a child process that cannot take the machine down."""

import os
import subprocess
import sys
from pathlib import Path

import cloudpickle

_CHILD = """
import pickle, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (int(sys.argv[1]), int(sys.argv[1])))
function, args = pickle.load(sys.stdin.buffer)
pickle.dump(function(*args), sys.stdout.buffer)
"""


def capped(function, *args, seconds=30):
    """Its result, within 1 GiB and `seconds` of CPU time, which a busy machine does not use up."""
    # A test's module cannot be imported by name, and would bring all that it imports.
    module = sys.modules[function.__module__]
    cloudpickle.register_pickle_by_value(module)
    try:
        work = cloudpickle.dumps((function, args))
    finally:
        cloudpickle.unregister_pickle_by_value(module)
    child = subprocess.run(
        [sys.executable, "-c", _CHILD, str(seconds)],
        input=work,
        capture_output=True,
        cwd=Path(__file__).parents[2],
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},  # each thread's buffers count against the cap
    )
    assert child.returncode == 0, f"exit status {child.returncode}\n{child.stderr.decode()[-4000:]}"
    return cloudpickle.loads(child.stdout)
