"""The examples in the README and the manual run, and the reference lists what there is."""

import os
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import dask_weights as dw
from dask_weights.cli import weights
from dask_weights.config import Tuning

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    assert found
    return "\n".join(found)


def run(folder, *command, **variables):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        command, cwd=folder, env=os.environ | variables | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.hub
def test_the_readme_runs(tmp_path):
    shown = run(tmp_path, "bash", "-ec", blocks("README.md", "console"))
    assert "gpt2, 12 layers on 4 ranks: hybrid tp=2 pp=2" in shown
    assert "llama, 30 layers on 3 ranks: tensor tp=3" in shown
    *_, shapes, verified = run(tmp_path, sys.executable, "-c", blocks("README.md", "python")).splitlines()
    assert shapes == "[(768, 1152), (768, 1152)]"
    kept = dw.plan(tmp_path / "gpt2.zarr", tp=2).bytes_kept
    assert kept <= int(verified) <= 1.05 * kept


@pytest.fixture
def folder(tiny_store, tmp_path):
    """A small model stands in for the store that the README makes."""
    (tmp_path / "gpt2.zarr").symlink_to(tiny_store[0])
    return tmp_path


def test_the_command_line_page_runs(folder, client):
    shown = run(folder, "bash", "-ec", blocks("docs/cli.md", "console"), SCHEDULER=client.scheduler.address)
    assert "Unloaded 'chat'." in shown and (folder / "load.html").exists()


def test_the_api_page_runs(folder):
    shown = run(folder, sys.executable, "-c", blocks("docs/api.md", "python"))
    assert shown.splitlines()[-2:] == [str(2 * 87168), "[19, 20]"]


def test_the_load_and_reload_workflows_run(folder, client):
    cluster = ["--scheduler", client.scheduler.address]
    shown = run(folder, sys.executable, ROOT / "workflows/load_model.py", "gpt2.zarr", "--tp", "2", *cluster)
    assert shown.endswith("in lm_head.weight on rank 1.\n")
    arguments = ["gpt2.zarr", "v2.zarr", "--tensor", "lm_head.weight", *cluster]
    shown = run(folder, sys.executable, ROOT / "workflows/reload_model.py", *arguments)
    assert shown.endswith("The reload read 12,288 bytes.\n")


def test_every_option_setting_and_command_is_in_the_reference():
    page = (ROOT / "docs/configuration.md").read_text()
    options = {
        field.name for config in (dw.WeightLoadingConfig, dw.DistributedConfig) for field in fields(config)
    }
    assert [name for name in options - {"tuning"} if f"`{name}`" not in page] == []
    assert set(re.findall(r"^\| `weights\.([\w-]+)`", page, re.M)) == {
        f.name.replace("_", "-") for f in fields(Tuning)
    }
    assert set(re.findall(r"^dask-weights (\w+)", blocks("docs/cli.md", "console"), re.M)) == set(
        weights.commands
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
