"""`pip install` with and without a compiler, and a load from each."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LOAD = """
import json, sys, dask_weights as dw
plan, shard = dw.plan(sys.argv[1]), dw.load_rank(sys.argv[1], rank=1, tp=2)
print(json.dumps([dw.__file__, plan.data_plane, plan.summary(), shard["lm_head.weight"].tobytes().hex()]))
"""


@pytest.mark.parametrize("plane", ["native", "numpy"])
def test_a_wheel_loads_and_says_which_data_plane_it_has(tiny_store, tmp_path, plane):
    project, site, built = (
        tmp_path / "project",
        tmp_path / "site",
        shutil.ignore_patterns("*.so", "__pycache__", "*.egg-info"),
    )
    for folder in ("pipeline", "plugins"):
        shutil.copytree(ROOT / folder, project / folder, ignore=built)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    environment = (
        os.environ | {"PYTHONPATH": str(site)} | ({"CC": "no-such-compiler"} if plane == "numpy" else {})
    )

    def python(*arguments):
        return subprocess.check_output([sys.executable, *arguments], env=environment, cwd=tmp_path, text=True)

    python("-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation", project)
    [wheel] = tmp_path.glob("*-cp311-abi3-*.whl")
    zipfile.ZipFile(wheel).extractall(site)

    path, found, summary, head = json.loads(python("-c", LOAD, tiny_store[0]))
    whole = tiny_store[1]["lm_head.weight"]
    assert (Path(path).parents[1], found, head) == (site, plane, whole[len(whole) // 2 :].tobytes().hex())
    for text in (summary, python("-m", "dask_weights.cli", "plugins")):
        assert ("Install a C compiler" in " ".join(text.split())) == (plane == "numpy")
    assert {"py.typed", "__init__.pyi", "weights.css", "live.js"} <= {file.name for file in site.rglob("*")}
