"""A scheduler and workers that share no loopback: each is in a network namespace that the test makes."""

import json
import os
import shutil
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

HOSTS = 4  # the scheduler with the client, and three workers
NETWORK = "10.77.0"  # exists only inside the namespaces, which have no route out


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@contextmanager
def namespaces():
    """Their names. The first holds the bridge, so the machine's own network is never touched."""
    if os.geteuid() != 0 or shutil.which("ip") is None:
        pytest.skip("Making network namespaces needs root and the `ip` command of iproute2.")
    names = [f"weights-{uuid.uuid4().hex[:8]}-{number}" for number in range(HOSTS)]
    with ExitStack() as stack:
        for name in names:
            try:
                ip("netns", "add", name)
            except subprocess.CalledProcessError as error:
                pytest.skip(f"This machine does not allow network namespaces: {error.stderr.decode()}")
            stack.callback(ip, "netns", "delete", name)
            ip("-n", name, "link", "set", "lo", "up")
        hub = names[0]
        ip("-n", hub, "link", "add", "eth0", "up", "type", "bridge")
        for number, name in enumerate(names[1:], 1):
            ip("-n", hub, "link", "add", f"port{number}", "type", "veth", "peer", "eth0", "netns", name)
            ip("-n", hub, "link", "set", f"port{number}", "master", "eth0", "up")
            ip("-n", name, "link", "set", "eth0", "up")
        for number, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"{NETWORK}.{number}/24", "dev", "eth0")
        yield names


CLIENT = """
import json, os, sys
import dask_weights as dw
from distributed import Client
from tests.support.checkpoints import assert_shards, llama

def sum_of_ranks(shard, dying=None):
    if shard.rank == dying:
        os._exit(1)
    import torch, torch.distributed as dist
    value = torch.tensor([shard.rank + 1])
    dist.all_reduce(value)
    return value.item()

with Client(sys.argv[1], timeout=120) as client:
    client.wait_for_workers(3, 120)
    with dw.load(sys.argv[2], dp=2, share=True) as model:
        facts = {"shared": model.stats.bytes_from_peers, "read": model.stats.bytes_transferred}
        facts["sums"] = model.run(sum_of_ranks, process_group=True)
        model.scale(dp=3)
        facts |= {"read to scale": model.stats.bytes_transferred, "nodes": model.health().nodes}
        assert_shards(model.run(dict), llama()[0])
        model.scale(dp=2)
        try:
            model.run(sum_of_ranks, dying=1, process_group=True)
        except dw.NodeLostError as error:
            facts["loss"] = str(error)
        facts["repaired"] = model.repair()
        assert_shards(model.run(dict), llama()[0])
print(json.dumps(facts))
"""


def test_a_shared_load_a_process_group_and_scale_work_between_hosts(tiny, tmp_path):
    scheduler, root = f"tcp://{NETWORK}.1:8786", Path(__file__).parents[2]
    with namespaces() as names, ExitStack() as stack, open(tmp_path / "log", "w") as log:

        def start(name, *command, **streams):
            command = ["ip", "netns", "exec", name, sys.executable, *command]
            process = stack.enter_context(subprocess.Popen(command, cwd=root, stderr=log, **streams))
            stack.callback(process.kill)
            return process

        start(names[0], "-m", "dask", "scheduler", "--host", f"{NETWORK}.1", "--no-dashboard")
        for name in names[1:]:
            options = ["--no-nanny", "--no-dashboard", "--nthreads=1", f"--local-directory={tmp_path}"]
            start(name, "-m", "dask", "worker", scheduler, *options)
        client = start(names[0], "-c", CLIENT, scheduler, tiny[0], stdout=subprocess.PIPE)
        printed, _ = client.communicate(timeout=240)
        assert client.returncode == 0, (tmp_path / "log").read_text()[-4000:]

    facts, size = json.loads(printed), sum(tensor.nbytes for tensor in tiny[1].values())
    assert (facts["read"], facts["shared"], facts["read to scale"]) == (size, size, 0)
    assert facts["sums"] == [3, 3]
    assert "Lost rank 1" in facts["loss"] and facts["repaired"] == [1]  # and rank 0 left its collective
    hosts = {node.removeprefix("tcp://").partition(":")[0] for node in facts["nodes"]}
    assert hosts == {f"{NETWORK}.{number}" for number in (2, 3, 4)}
