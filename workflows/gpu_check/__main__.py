"""Build, test and benchmark on this machine's GPU, with no network, and write gpu.json and gpu.md.

It starts on the standard library alone, and leaves the checkout and the Python environment as they are.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from workflows.gpu_check import report
from workflows.gpu_check.steps import Check

SECONDS = 450  # with what stopping a late step takes, under eight minutes


def parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m workflows.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("gpu-results"), help="for the two files (default: gpu-results)")
    add("--wheels", type=Path, help="a folder with wheels of what this Python lacks, peers included")
    add("--size", help="of the benchmark's model (default: 4GB, and 8MB on the double)")
    add("--work-dir", type=Path, help="for the build and the checkpoints: needs four times --size")
    add("--peers-python", default=sys.executable, help="the interpreter that has the peers (default: this)")
    add("--double", action="store_true", help="use the test double of CuPy; this says nothing of any GPU")
    options = parser.parse_args(arguments)
    if options.wheels and not any(options.wheels.glob("*.whl")):
        parser.error(f"--wheels {options.wheels} holds no wheels.")
    if options.work_dir and not options.work_dir.is_dir():
        parser.error(f"--work-dir {options.work_dir} is not a folder.")
    options.size = options.size or ("8MB" if options.double else "4GB")
    return options


def main(arguments=None):
    options, began = parse(arguments), time.monotonic()
    results = {"double": options.double, "card": None, "steps": {}}
    with tempfile.TemporaryDirectory(prefix="gpu-check-", dir=options.work_dir) as folder:
        check = Check(options, Path(folder).resolve(), results)
        for step, seconds in check.steps():
            print(f"{step.__name__} ...", flush=True)
            outcome = check.attempt(step, min(seconds, began + SECONDS - time.monotonic()))
            results["steps"][step.__name__] = outcome
            results["seconds"] = time.monotonic() - began
            report.save(options.out, results)  # after each, as whoever lends the machine may end the run
    print(f"\n{report.markdown(results)}\nThis is also in {options.out}/gpu.md and gpu.json.")
    return 0 if report.passed(results) else 1


if __name__ == "__main__":
    sys.exit(main())
