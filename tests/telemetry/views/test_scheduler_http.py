"""The page and the series on real schedulers. These fail first when Dask changes its private parts."""

import contextlib
import json
import subprocess
import sys
from urllib.error import HTTPError

import pytest
from distributed import Client, LocalCluster

from dask_weights.telemetry.plugin import Telemetry
from dask_weights.telemetry.record import TOPIC
from dask_weights.telemetry.views import scheduler_http
from tests.support.telemetry import description, event, fetch, series


@contextlib.contextmanager
def scheduler(**options):
    """A client of a running scheduler that has just been given the plugin, and its web server's URL."""
    settings = {"n_workers": 0, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(**settings, scheduler_kwargs=options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        client.register_plugin(Telemetry())
        yield client, f"http://127.0.0.1:{cluster.scheduler.http_server.port}"


def count(client, nbytes):
    client.cluster.scheduler.plugins[Telemetry.name].begin(description())
    client.log_event(TOPIC, event(0, {"source_bytes": nbytes}))


@pytest.mark.parametrize("prefix", ["", "/team/v1.0"])
def test_the_page_joins_the_dashboard_under_its_prefix(prefix):
    with scheduler(http_prefix=prefix) as (client, url):
        count(client, 5)
        assert 'href="weights"' in fetch(f"{url}{prefix}/workers")
        assert 'href="status"' in fetch(f"{url}{prefix}/weights")
        assert fetch(f"{url}{prefix}/weights/") == fetch(f"{url}{prefix}/weights")
        assert json.loads(fetch(f"{url}{prefix}/weights/state.json"))["shown"]["load"] == "load-1"
        assert "in two lines" in fetch(f"{url}{prefix}/weights/report.html?load=load-1")
        with pytest.raises(HTTPError, match="404"):
            fetch(f"{url}{prefix}/weights/report.html?load=forgotten")
        metrics = fetch(f"{url}{prefix}/metrics")
        assert series(metrics)["bytes_transferred_total"] == 5
        assert "dask_scheduler_workers" in metrics


def test_without_a_dashboard_there_is_no_page_but_there_are_series():
    with scheduler(dashboard=False) as (client, url):
        count(client, 5)
        for path in ("/weights", "/weights/state.json"):
            with pytest.raises(HTTPError, match="404"):
                fetch(url + path)
        assert series(fetch(f"{url}/metrics"))["bytes_transferred_total"] == 5


def test_the_plugin_can_be_installed_twice_removed_and_installed_again():
    with scheduler() as (client, url):
        count(client, 5)
        client.register_plugin(Telemetry())
        assert series(fetch(f"{url}/metrics"))["bytes_transferred_total"] == 5
        client.unregister_scheduler_plugin(Telemetry.name)
        assert json.loads(fetch(f"{url}/weights/state.json"))["loads"] == []
        client.register_plugin(Telemetry())
        count(client, 7)
        assert series(fetch(f"{url}/metrics"))["bytes_transferred_total"] == 7
        assert client.sync(client.scheduler.weights_stats)["loads"][0]["counts"] == {"source_bytes": 7}
        assert fetch(f"{url}/weights").count('<a href="weights">') == 1


def test_schedulers_in_one_process_keep_their_own_series():
    with scheduler(dashboard=False) as (first, first_url), scheduler(dashboard=False) as (second, second_url):
        count(first, 1)
        count(second, 2)
        urls = (first_url, second_url, first_url)
        assert [series(fetch(f"{url}/metrics"))["bytes_transferred_total"] for url in urls] == [1, 2, 1]


def test_a_page_that_cannot_be_installed_is_a_warning_and_stops_nothing_else(monkeypatch, caplog):
    monkeypatch.delattr(scheduler_http, "dashboard_prefix")
    with scheduler(dashboard=False) as (client, url):
        count(client, 5)
        assert series(fetch(f"{url}/metrics"))["bytes_transferred_total"] == 5
    assert "Could not install dask_weights.telemetry.views.dashboard" in caplog.text


LOAD = """
import sys
absent, dashboard = sys.argv[2].split(), sys.argv[3] == "on"
sys.modules.update(dict.fromkeys(absent))  # importing them now fails as if they were not installed
from distributed import Client
import dask_weights as dw

options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
options["scheduler_kwargs"] = {"dashboard": dashboard}
with Client(n_workers=1, processes=False, **options), dw.load(sys.argv[1], device="cpu") as model:
    print(model.stats.bytes_transferred, sys.modules.get("bokeh"))
"""


@pytest.mark.parametrize(("absent", "dashboard"), [("bokeh prometheus_client", "on"), ("", "off")])
def test_a_load_needs_no_bokeh_and_imports_none(tiny, absent, dashboard):
    folder, tensors = tiny
    command = [sys.executable, "-c", LOAD, folder, absent, dashboard]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.stdout.split() == [str(sum(t.nbytes for t in tensors.values())), "None"], result.stderr
    assert "Could not install" not in result.stderr
