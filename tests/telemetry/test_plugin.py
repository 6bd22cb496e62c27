"""History, and the Prometheus series that must outlast it."""

import pytest

from dask_weights.telemetry.counters import MAX_LABELS
from dask_weights.telemetry.plugin import Telemetry
from dask_weights.telemetry.record import OPERATIONS, TOPIC
from dask_weights.telemetry.views.metrics import exposition
from tests.support.telemetry import AWKWARD, MIB, description, event, model_info, operation, series


def scrape(telemetry):
    return series(exposition(telemetry).decode())


def test_history_is_bounded_and_never_drops_a_running_load():
    telemetry = Telemetry(history=2)
    for name in "abcde":
        telemetry.begin(description(load=name))
    for name in "bcde":
        telemetry.end(name, None)
    assert [load["load"] for load in telemetry.stats()["loads"]] == ["a", "d", "e"]
    telemetry.end("a", None)
    assert [load["load"] for load in telemetry.stats()["loads"]] == ["a", "e"]
    assert [load["load"] for load in telemetry.stats("e")["loads"]] == ["e"]
    assert telemetry.stats("b")["loads"] == []


def test_an_event_reaches_its_own_load_only():
    telemetry = Telemetry()
    for name in "ab":
        telemetry.begin(description(load=name))
    telemetry.log_event(TOPIC, event(0, {"placed_bytes": 1}, load="b"))
    telemetry.log_event("another topic", event(0, {"placed_bytes": 1}, load="a"))
    for stray in ("text", {"load": ["a"]}, event(0, {"placed_bytes": 1}, load="unknown")):
        telemetry.log_event(TOPIC, stray)
    assert [load["placed_bytes"] for load in telemetry.stats()["loads"]] == [0, 1]


@pytest.mark.parametrize("scrape_every", [1, 7])
def test_counters_keep_what_history_forgets(scrape_every):
    telemetry, before = Telemetry(history=1), {}
    for number in range(1, 15):
        name, counts = str(number), {"source_bytes": 10, "seconds:read": 0.1, "retry:timeout": 2}
        telemetry.begin(description(load=name))
        telemetry.log_event(TOPIC, event(0, counts, task=(0, 0.3), load=name))
        telemetry.end(name, None if number % 2 else "It broke.")
        if number % scrape_every == 0:
            now = scrape(telemetry)
            assert all(now[key] >= value for key, value in before.items())
            assert (now["bytes_transferred_total"], now["successful_loads_total"]) == (10 * number, number)
            before = now
    assert before["retries_by_cause_total", "timeout"] == 28
    assert before["loads_ended_total", "done"] == before["loads_ended_total", "failed"] == 7
    assert before["load_time_seconds_total"] == pytest.approx(4.2)


def test_labels_are_bounded_and_stay_text():
    telemetry, odd = Telemetry(), f'"}} 1\n{AWKWARD}'
    telemetry.begin(description())
    telemetry.log_event(TOPIC, event(0, {f"retry:{cause}": 1 for cause in [odd, *range(99)]}))
    retries = {key[1]: n for key, n in scrape(telemetry).items() if key[0] == "retries_by_cause_total"}
    assert (len(retries), sum(retries.values()), retries[odd]) == (MAX_LABELS + 1, 100, 1)


def test_gauges_follow_loads_and_models():
    telemetry, described = Telemetry(), description()
    telemetry.begin(described)
    telemetry.log_event(TOPIC, event(0, {"placed_bytes": MIB}))
    info = model_info(described, "degraded")
    info["ranks"][0]["alive"] = False
    telemetry.models = {"model-1": info}.copy
    now = scrape(telemetry)
    assert (now["loads_running"], now["bytes_pending"]) == (1, 159 * MIB)
    assert (now["models", "degraded"], now["resident_bytes", "cpu"]) == (1, 120 * MIB)
    telemetry.end("load-1", None)
    telemetry.models = dict
    now = scrape(telemetry)
    assert now["loads_running"] == now["models", "degraded"] == now["resident_bytes", "cpu"] == 0


@pytest.mark.parametrize("kind", OPERATIONS)
def test_other_operations_are_recorded_but_never_count_as_loads(kind):
    telemetry = Telemetry(history=1)
    telemetry.begin(description())
    telemetry.end("load-1")
    before = scrape(telemetry)
    for name, error in [("a", None), ("b", "It broke."), ("c", ...)]:
        telemetry.begin(operation(kind, name))
        counts = {"source_bytes": 7, "placed_bytes": 5, "seconds:read": 1}
        telemetry.log_event(TOPIC, event(0, counts, task=(0, 1), load=name, at=f"tcp://{name}"))
        if error is not ...:
            telemetry.end(name, error)
    assert scrape(telemetry) == before | {
        ("operations_done_total", kind): 1,
        ("operations_failed_total", kind): 1,
        ("operations_running", kind): 1,
        ("operation_bytes_transferred_total", kind): 21,
    }
    stats = telemetry.stats()
    assert [load["load"] for load in stats["loads"]] == ["load-1"]
    assert [(other["load"], other["placed_bytes"]) for other in stats["operations"]] == [("b", 5), ("c", 5)]
