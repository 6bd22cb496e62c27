"""The page and the report in a browser, showing scripted loads."""

import pytest
from distributed import Client, LocalCluster

from dask_weights.telemetry.plugin import Telemetry
from dask_weights.telemetry.views.report import render_report
from dask_weights.text import printable
from tests.support.telemetry import AWKWARD, MIB, Scripted, description, event, model_info, node, operation

COLOURS = """() => {
  const map = document.getElementById("map");
  const pixels = map.getContext("2d").getImageData(0, 0, map.width, map.height).data;
  const found = {blue: 0, red: 0};
  for (let i = 0; i < pixels.length; i += 4) {
    const colour = {"47,111,222,255": "blue", "229,72,77,255": "red"}[pixels.slice(i, i + 4).join()];
    if (colour) found[colour] += 1;
  }
  return found;
}"""


@pytest.fixture(scope="module")
def site():
    options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"http_prefix": "/a/b"},
    }
    with LocalCluster(n_workers=0, **options) as cluster, Client(cluster, set_as_default=False) as client:
        client.register_plugin(Telemetry())
        yield (
            cluster.scheduler.plugins[Telemetry.name],
            f"http://127.0.0.1:{cluster.scheduler.http_server.port}/a/b/",
        )


@pytest.fixture
def telemetry(site):
    site[0].loads, site[0].models = {}, dict
    return site[0]


def awkward_load():
    described = description(name=AWKWARD, source=AWKWARD, summary=AWKWARD, origins={"mirror-1": AWKWARD})
    described["ranks"][2] |= {"node": AWKWARD, "host": AWKWARD, "device": AWKWARD}
    load = Scripted(described)
    load.run(1, [20, 20, 2, 20])
    load.record.apply(event(2, {f"retry:{AWKWARD}": 1}, task=(0, 1, AWKWARD), at=AWKWARD))
    return load


def assert_names_stayed_text(page):
    for part in ("h1", "#diagnosis", "#nodes", "#incidents", "#slowest"):
        assert printable(AWKWARD) in page.text_content(part)
    assert page.locator("img[src=x]").count() == 0
    assert page.evaluate("window.ran") is None


def test_the_page_goes_from_empty_to_live_and_a_click_picks_a_load(page, site, telemetry):
    page.goto(site[1] + "weights")
    page.wait_for_selector("text=No load yet")
    old, new = Scripted(description(load="old")), Scripted(description(load="new"))
    old.end("It broke.")
    new.run(1, [10] * 4)
    telemetry.loads = {"old": old.record, "new": new.record}
    page.wait_for_selector("#load[data-load=new]")
    page.click("#loads a:has-text('failed')")
    page.wait_for_selector("#load[data-load=old] #diagnosis:has-text('It broke.')")
    assert all(url.startswith(site[1]) for url in page.requested)


def test_the_map_of_256_ranks_fills_in_proportion_and_marks_the_slow_ones(page, site, telemetry):
    load = Scripted(description(ranks=256, layers=8))
    load.run(1, [10 if rank // 8 == 17 else 60 for rank in range(256)])
    telemetry.loads = {"load-1": load.record}
    page.goto(site[1] + "weights")
    page.wait_for_selector("#diagnosis:has-text('all on host node-17')")
    colours = page.evaluate(COLOURS)
    assert colours["red"] / colours["blue"] == pytest.approx(8 * 10 / (248 * 60), rel=0.35)
    assert (page.locator("#nodes tr").count(), page.locator("#nodes tr.blamed").count()) == (256, 8)
    assert node(136) in page.text_content("#nodes tr")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_convert_is_shown_as_what_it_is(page, site, telemetry):
    load, convert = Scripted(description()), Scripted(operation(target=AWKWARD))
    load.run(1, [40] * 4)
    load.end()
    convert.now = 2.0
    convert.record.apply(event(0, {"placed_bytes": 10 * MIB, "seconds:read": 1}, load="operation-1"))
    telemetry.loads = {"load-1": load.record, "operation-1": convert.record}
    page.goto(site[1] + "weights")
    page.wait_for_selector("#operations a.current:has-text('running')")
    assert "The convert has done 10" in page.text_content("#diagnosis")
    assert printable(AWKWARD) in page.text_content("header .source")
    assert "rank" not in page.inner_text("#load").lower()
    page.click("#loads a")
    page.wait_for_selector("#load[data-load=load-1] #map")
    assert "of computation: decompressing, patching, verifying and casting" in page.text_content("#phases")


def test_names_stay_text_on_the_page(page, site, telemetry):
    load = awkward_load()
    telemetry.loads, telemetry.models = {"load-1": load.record}, {"model-1": model_info(load.described)}.copy
    page.goto(site[1] + "weights")
    page.wait_for_selector("#load[data-load=load-1] #incidents p")
    assert_names_stayed_text(page)
    assert printable(AWKWARD) in page.text_content("#models")


def test_a_report_is_one_file_in_which_names_stay_text(page, tmp_path):
    report = tmp_path / "report.html"
    report.write_text(render_report(awkward_load().record.snapshot()), encoding="utf-8")
    page.goto(report.as_uri())
    page.wait_for_selector("#timeline")
    assert_names_stayed_text(page)
    assert page.text_content("#plan") == printable(AWKWARD)
    assert "read" in page.text_content("#phases")
    assert page.requested == [report.as_uri()]


def test_a_report_gives_its_verdict_plan_and_statistics_without_scripts():
    load = Scripted(description())
    load.run(20, [20, 20, 2, 20])
    static = render_report(load.end()).partition("<script")[0]
    for text in (f"{node(2)} was the slowest", "The plan\nin two lines", "160 MiB in 20.0 s"):
        assert text in static
