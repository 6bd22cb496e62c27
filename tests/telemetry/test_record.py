import json

import msgpack
import pytest
from hypothesis import given, strategies as st

from dask_weights.telemetry.record import LoadRecord
from dask_weights.telemetry.timeline import MAX_POINTS, Timeline, placed_at, rates
from tests.support.telemetry import MIB, Scripted, description, event, node


def test_reports_add_up_by_rank_and_by_layer():
    record = LoadRecord(description(ranks=2))
    record.apply(event(0, {"placed_bytes": 5, "layer:1": 5, "source_bytes": 8}))
    record.apply(event(0, {"placed_bytes": 2, "layer:1": 1, "layer:2": 1}))
    record.apply(event(1, {"placed_bytes": 3, "source_bytes": 3}))
    snapshot = record.snapshot()
    assert (snapshot["placed_bytes"], snapshot["counts"]) == (10, {"source_bytes": 11})
    assert [rank["placed_bytes"] for rank in snapshot["ranks"]] == [7, 3]
    assert snapshot["ranks"][0]["placed_layers"] == {"1": 6, "2": 1}


def test_a_snapshot_is_plain_data_that_later_reports_leave_alone():
    load = Scripted(description())
    snapshot = load.run(1, [10] * 4)
    before = json.dumps(snapshot, allow_nan=False)
    load.run(1, [10] * 4)
    assert json.dumps(msgpack.unpackb(msgpack.packb(snapshot))) == before


def test_a_task_that_runs_twice_is_traffic_twice_but_placed_once():
    record = LoadRecord(description(ranks=1, layers=1, layer_bytes=10))
    for _ in range(2):
        record.apply(event(0, {"placed_bytes": 10, "layer:0": 10, "source_bytes": 10}))
    snapshot = record.snapshot()
    assert (snapshot["placed_bytes"], snapshot["counts"]["source_bytes"]) == (10, 20)
    assert snapshot["ranks"][0]["placed_layers"] == {"0": 10}


def test_a_moved_rank_starts_from_zero_and_its_old_node_places_nothing():
    record, counts = LoadRecord(description(ranks=1)), {"placed_bytes": 4, "layer:0": 4, "source_bytes": 4}
    record.apply(event(0, counts, task=(100, 101)))
    record.move(0, "tcp://spare:1", "spare", "its worker died")
    record.apply(event(0, counts))
    assert record.snapshot()["placed_bytes"] == 0
    record.apply(event(0, counts, task=(5000, 5002), at="tcp://spare:1"))
    snapshot = record.snapshot()
    (rank,) = snapshot["ranks"]
    assert (rank["node"], rank["placed_bytes"], rank["placed_layers"]) == ("tcp://spare:1", 4, {"0": 4})
    assert rank["seconds"] == 3  # the two machines' clocks are far apart
    assert (snapshot["counts"]["source_bytes"], snapshot["moves"]) == (12, 1)
    assert [(i["kind"], i["node"]) for i in snapshot["incidents"]] == [("move", node(0))]


def test_only_bytes_and_ended_tasks_are_activity():
    record = LoadRecord(description())
    record.apply(event(0, {"retry:timeout": 1, "requests": 1, "seconds:read": 5.0}))
    assert record.activity == 0
    record.apply(event(0, {"source_bytes": 1}))
    record.apply(event(0, {}, task=(0, 1)))
    assert record.activity == 2


@pytest.mark.parametrize(
    "bad",
    [
        None,
        "text",
        {},
        event(9, {"source_bytes": 1}),
        event(0, {"source_bytes": 1}, load="another"),
        event(0, {"source_bytes": 1}) | {"rank": [0]},
        event(0, [1]),
        *(event(0, {"source_bytes": 1, "requests": n}) for n in ("1", -1, float("nan"), float("inf"))),
        event(0, {"source_bytes": 1, 2: 3}),
        event(0, {"source_bytes": 1}) | {"task": {"ok": True}},
        event(0, {"source_bytes": 1}) | {"task": 1},
    ],
)
def test_what_is_not_a_report_of_this_load_changes_nothing(bad):
    record = LoadRecord(description(), clock=lambda: 0.0)
    before = record.snapshot()
    record.apply(bad)
    assert (record.snapshot(), record.activity) == (before, 0)


def test_the_first_end_decides_and_stops_the_clock():
    load = Scripted(description())
    load.run(2, [1] * 4)
    load.end("It broke.")
    load.now += 10
    snapshot = load.end()
    assert (snapshot["state"], snapshot["error"], snapshot["seconds"]) == ("failed", "It broke.", 2)


def test_a_long_and_troubled_load_stays_small():
    load = Scripted(description(ranks=1))
    for step in range(5000):
        load.now += 1
        counts = {"placed_bytes": 1, f"retry:{step}": 1, f"layer:{step}": 1}
        load.record.apply(event(0, counts, task=(0, 1, "x" * 5000)))
    snapshot = load.record.snapshot()
    assert snapshot["failed"] == snapshot["placed_bytes"] == 5000
    assert len(json.dumps(snapshot)) < 40_000


@given(st.lists(st.tuples(st.floats(0.001, 5), st.integers(0, MIB)), min_size=1), st.integers(1, 60))
def test_a_thinned_timeline_loses_no_byte(steps, bins):
    timeline, now, placed = Timeline(), 0.0, 0
    for seconds, nbytes in steps * 30:
        now, placed = now + seconds, placed + nbytes
        timeline.add(now, placed)
    assert len(timeline.points) <= MAX_POINTS
    assert placed_at(timeline.points, now) == pytest.approx(placed)
    assert sum(rates(timeline.points, now, bins)) * now / bins == pytest.approx(placed)


def test_rates_show_when_the_bytes_came():
    assert rates([(0, 0), (1, 100), (2, 100), (2.5, 0), (4, 30)], 4, 4) == pytest.approx([100, 0, 10, 20])
