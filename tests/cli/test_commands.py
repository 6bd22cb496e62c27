import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import urllib.request

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file

from dask_weights.cli import weights
from tests.support.checkpoints import save
from tests.support.servers import http_server, shared_s3

COMMAND = [sys.executable, "-m", "dask_weights.cli"]


def run(*words, status=0):
    result = CliRunner().invoke(weights, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def answer(*words, status=0):
    return json.loads(run(*words, "--json", status=status).stdout)


def test_convert_verify_and_export(tiny, tmp_path):
    store = tmp_path / "model.zarr"
    assert "39 tensors, 169 KiB" in run("convert", tiny[0], store).stdout
    assert "intact" in run("verify", store).stdout
    assert answer("export", store, tmp_path / "out")["tensors"] == 39
    np.testing.assert_equal(load_file(tmp_path / "out" / "model.safetensors"), tiny[1])

    shutil.rmtree(store / "lm_head.weight")
    assert answer("verify", store, status=1)["damaged_tensors"] == ["lm_head.weight"]


def test_inspect_and_plan(tiny_store):
    facts = answer("inspect", tiny_store[0])
    assert (facts["format"], facts["family"], facts["valid_tp"], facts["nbytes"]) == (
        "store",
        "llama",
        [1, 2, 4],
        173184,
    )
    assert "lm_head.weight" in run("inspect", tiny_store[0], "--tensors").stdout
    plan = answer("plan", tiny_store[0], "--pp", 2, "--capacities", "100kB,300kB")
    assert [(rank["layers"], rank["capacity"]) for rank in plan["ranks"]] == [
        ([0], 100_000),
        ([1, 2, 3], 300_000),
    ]


def test_load_as_json_prints_one_object_and_nothing_else(tiny_store):
    done = subprocess.run(
        [*COMMAND, "load", tiny_store[0], "--tp", "2", "--json"], capture_output=True, check=True
    )
    result = json.loads(done.stdout)
    assert result["stats"]["bytes_verified"] == result["plan"]["bytes_kept"] == 2 * 87168
    assert result["tensor_parallel"]["total_partitions"] == 60 and result["seconds"] > 0
    assert done.stderr == b""


def test_on_a_terminal_load_draws_bars_and_stays_up_with_its_dashboard(tiny):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        [*COMMAND, "load", tiny[0], "--pp", "2", "--stay"], stdout=theirs, stderr=theirs, env=environment
    ) as process:
        os.close(theirs)
        try:
            shown = b""
            while b"Ctrl-C" not in shown:
                shown += os.read(ours, 65536)
            page = shown.split(b"Dashboard: ")[1].split()[0].decode()
            assert page.endswith("/weights") and urllib.request.urlopen(page).status == 200
            assert b"rank 1" in shown and "━".encode() in shown
        finally:
            process.send_signal(signal.SIGINT)
    os.close(ours)
    assert process.returncode == 0


def test_a_dashboard_that_was_asked_for_and_cannot_be_had_is_explained(tiny, client):
    without_bokeh = "import sys; sys.modules['bokeh'] = None; from dask_weights.cli import weights; weights()"
    words = ["load", tiny[0], "--dashboard"]
    done = subprocess.run([sys.executable, "-c", without_bokeh, *words], capture_output=True, check=True)
    assert b"no dashboard, as it needs bokeh" in done.stderr
    assert "scheduler was started without one" in run(*words, "--scheduler", client.scheduler.address).stderr


def test_a_resident_model_and_its_statistics_are_seen_from_other_commands(tiny, client, tmp_path):
    cluster = ["--scheduler", client.scheduler.address]
    source = shared_s3().upload(tiny[0], "weights/cli/tiny")
    (tmp_path / "s3.json").write_text(json.dumps(shared_s3().options))
    options = ["--storage-options", f"@{tmp_path}/s3.json", "--report", tmp_path / "report.html"]
    loaded = answer("load", source, "--tp", 2, "--name", "chat", *cluster, *options)
    try:
        assert run("ls", *cluster).stdout.splitlines()[1].split()[:3] == ["chat", "ready", "tp=2"]
        latest = answer("stats", *cluster)["loads"][-1]
        assert latest["stats"] == loaded["stats"]
        assert f"Load {latest['load']}" in run("stats", *cluster).stdout
        assert "weights/cli/tiny" in (tmp_path / "report.html").read_text()
    finally:
        run("unload", "chat", *cluster)
    assert answer("ls", *cluster) == {"models": []}


def test_cache_is_warmed_shown_and_cleared(tiny_store, client, tmp_path):
    cache = ["--cache-dir", tmp_path]
    with http_server(tiny_store[0]) as server:
        assert answer("cache", "warm", server.url, *cache)["fetched_bytes"] == 173184
        stats = answer("load", server.url, "--tp", 4, *cache, "--scheduler", client.scheduler.address)[
            "stats"
        ]
    assert stats["bytes_transferred"] == 0 and stats["cache_hit_rate"] == 1
    assert answer("cache", "show", *cache)["nbytes"] >= 173184
    assert "0 chunks" in run("cache", "clear", *cache).stdout


def test_warming_a_cache_on_a_full_disk_fails_with_the_cause(tiny_store, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "writev", lambda *_: 0)  # a write ends short
    with http_server(tiny_store[0]) as server:
        failure = answer("cache", "warm", server.url, "--cache-dir", tmp_path, status=1)
    assert failure["type"] == "StorageError" and "No space left" in failure["error"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["plan", "{tiny}", "--tp", "3"], "Valid tp for this model: 1, 2, 4."),
        (["plan", "{tiny}", "--strategy", "magic"], "Unknown strategy 'magic'"),
        (["plan", "{tiny}", "--timeout", "soon"], "timeout must be"),
        (["load", "{tiny}/absent"], "absent"),
        (["load", "{tiny}", "--report", "{tiny}/absent/report.html"], "does not exist"),
        (["convert", "{tiny}", "{tiny}"], "{tiny}"),
        (["ls"], "--scheduler"),
        (["stats", "--scheduler", "{tiny}/absent.json"], "Cannot reach the Dask scheduler"),
    ],
)
def test_a_mistake_ends_with_a_message(tiny, words, message):
    result = run(*[word.format(tiny=tiny[0]) for word in words], "--json", status=1)
    assert message.format(tiny=tiny[0]) in result.stderr
    assert message.format(tiny=tiny[0]) in json.loads(result.stdout)["error"]


def test_a_malformed_option_is_not_echoed(tiny):
    assert "hush" not in run("plan", tiny[0], "--storage-options", '{"secret": "hush"', status=2).output


def test_names_from_a_checkpoint_cannot_drive_the_terminal(tmp_path):
    save(tmp_path, {"\x1b[2J[bold]w\n": np.ones(2)})
    shown = CliRunner().invoke(weights, ["inspect", str(tmp_path), "--tensors"], color=True).stdout
    assert "\\x1b[2J[bold]w\\n" in shown and "\x1b" not in shown


def test_it_is_a_dask_command_too():
    listed = json.loads(
        subprocess.check_output([sys.executable, "-m", "dask", "weights", "plugins", "--json"])
    )
    assert {"pipeline", "tensor", "hybrid", "expert", "llama"} <= {
        plugin["name"] for plugin in listed["plugins"]
    }


def test_plan_with_capacities_and_no_sizes_lists_the_layouts_that_fit(tiny):
    halved = answer("plan", tiny[0], "--capacities", "100kB")
    first = {"tp": 1, "pp": 2, "ep": 1, "dp": 1, "ranks": 2, "largest_shard": 86_656, "fullest": 0.86656}
    assert halved["layouts"][0] == first and halved["layout"]["pp"] == 2
    assert [layout["ranks"] for layout in halved["layouts"][:4]] == [2, 2, 3, 4]
    assert "2 2 1 1 1 85.1 KiB 87%" in " ".join(run("plan", tiny[0], "--capacities", "100kB").stdout.split())
    assert len(answer("plan", tiny[0], "--capacities", "100kB,100kB,100kB")["ranks"]) == 2
    assert answer("plan", tiny[0], "--capacities", "1kB", status=1)["type"] == "CapacityError"

    # A model that fits one rank has the plan that it has without the list.
    whole = answer("plan", tiny[0], "--capacities", "1MB")
    assert whole.pop("layouts") and whole == answer("plan", tiny[0], "--capacities", "1MB", "--pp", 1)
