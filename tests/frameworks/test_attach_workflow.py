import re
import subprocess
import sys
import zlib
from pathlib import Path

import dask_weights as dw

SCRIPT = Path(__file__).parents[2] / "workflows" / "attach_resident.py"


def test_other_processes_see_their_ranks_after_the_loading_client_has_gone(tiny, client):
    folder, tensors = tiny
    options = ["--tp=2", "--name=workflow", f"--scheduler={client.scheduler.address}"]
    result = subprocess.run([sys.executable, SCRIPT, folder, *options], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    assert len(set(re.findall(r"process (\d+)", result.stdout))) == 3
    halves = tensors["lm_head.weight"][:48], tensors["lm_head.weight"][48:]
    expected = [(str(rank), f"{zlib.crc32(half.tobytes()):08x}") for rank, half in enumerate(halves)]
    assert re.findall(r"attached rank (\d).* lm_head.weight has CRC (\w+)", result.stdout) == expected
    assert "workflow" not in [model["name"] for model in dw.resident_models(client=client)]
