"""What a load does to the process that calls it, and what it refuses to start there."""

import subprocess
import sys

import pytest

import dask_weights as dw
from dask_weights.cluster.client import local_cluster

SCRIPT = """
import gc, logging, os, sys, traceback, warnings
import dask, distributed

def ours_to_leave_alone():
    profile = dask.config.get("distributed.worker.profile.enabled")
    hooks = sys._current_frames, sys.excepthook, gc.isenabled(), logging.getLogRecordFactory()
    return hooks, profile, dict(os.environ)

before = ours_to_leave_alone()
import dask_weights as dw

source, address = sys.argv[1:]
dask.config.set({"weights.dashboard": False})
with dw.load(source) as model:
    assert ours_to_leave_alone() == before
    assert model.run(lambda _: dask.config.get("distributed.worker.profile.enabled")) == [False]

def load(**options):
    try:
        with dw.load(source, pp=1, **options) as model:
            print(model.run(len), flush=True)
    except dw.ClusterError as error:
        print(error, flush=True)

def forked(work):
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
        return
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)

forked(load)
with distributed.Client(address):
    load()
    forked(lambda: (load(), load(scheduler=address)))
    load()
"""


def test_a_load_changes_nothing_that_is_not_ours_and_works_after_a_fork_or_says_why(tiny, client):
    command = [sys.executable, "-c", SCRIPT, tiny[0], client.scheduler.address]
    lines = subprocess.run(
        command, stdout=subprocess.PIPE, text=True, check=True, timeout=180
    ).stdout.splitlines()
    assert "forked after its Dask client was made" in lines.pop(2)
    assert lines == ["[39]"] * 4


@pytest.mark.parametrize(
    ("sizes", "error", "message"),
    [
        ({"tp": 4096}, dw.PlanError, "Valid tp"),
        ({"tp": 3}, dw.PlanError, "Valid tp"),
        ({"dp": 4096}, dw.ClusterError, "each of these 4,096 ranks would be a process"),
    ],
)
def test_an_impossible_layout_is_refused_before_any_process_starts(tiny, monkeypatch, sizes, error, message):
    monkeypatch.setattr(local_cluster, "_WorkerProcesses", lambda: pytest.fail("A process was started."))
    with pytest.raises(error, match=message):
        dw.load(tiny[0], **sizes)
