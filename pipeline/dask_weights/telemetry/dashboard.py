"""The Weights page of the scheduler's dashboard.

The browser polls one JSON route and does the drawing. So the page costs the scheduler nothing while
nobody looks, and no more for ten viewers than for one.
"""

from __future__ import annotations

import json
import re
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tornado.web import HTTPError, RequestHandler

from dask_weights.telemetry import scheduler_http
from dask_weights.telemetry.overview import load_entry, model_entry, overview
from dask_weights.telemetry.report import render_report, scripts, styles

if TYPE_CHECKING:
    from distributed import Scheduler

    from dask_weights.telemetry.plugin import Telemetry

PAGE = "weights"
FRESH = 0.4  # seconds for which viewers share one answer


def state(telemetry: Telemetry, load: str | None = None) -> dict[str, Any]:
    """The lists, and one load in full: the one asked for, else the newest that runs, else the newest."""
    records = sorted(reversed(telemetry.loads.values()), key=lambda record: record.state != "loading")
    shown = telemetry.loads.get(load or "") or next(iter(records), None)
    return {
        "loads": [load_entry(record.totals()) for record in records],
        "models": [model_entry(info) for info in telemetry.models.values()],
        "shown": shown and overview(shown.snapshot()),
    }


class _Site:
    def __init__(self, scheduler: Scheduler, current: Callable[[], Telemetry]) -> None:
        self.scheduler, self.current = scheduler, current
        self._answers: dict[str | None, str] = {}
        self._expiry = 0.0

    def page(self) -> str:
        content = f'<div id="weights" class="weights"></div>{scripts("live.js")}'
        return scheduler_http.framed(self.scheduler, styles(), content)

    def answer(self, load: str | None) -> str:
        telemetry = self.current()
        if time.monotonic() > self._expiry:
            self._answers, self._expiry = {}, time.monotonic() + FRESH
        load = load if load in telemetry.loads else None
        if load not in self._answers:
            self._answers[load] = json.dumps(state(telemetry, load), separators=(",", ":"))
        return self._answers[load]


class _Handler(RequestHandler):
    def initialize(self, site: _Site) -> None:
        self.site = site


class _Page(_Handler):
    def get(self) -> None:
        self.write(self.site.page())


class _State(_Handler):
    def get(self) -> None:
        self.set_header("Content-Type", "application/json")
        self.set_header("X-Content-Type-Options", "nosniff")
        self.set_header("Cache-Control", "no-store")
        self.write(self.site.answer(self.get_query_argument("load", None)))


class _Report(_Handler):
    def get(self) -> None:
        record = self.site.current().loads.get(self.get_query_argument("load"))
        if record is None:
            raise HTTPError(404, reason="The scheduler does not remember that load")
        self.write(render_report(record.snapshot()))


def install(scheduler: Scheduler, current: Callable[[], Telemetry]) -> None:
    """Add the page, unless the dashboard is off. Nothing is read or rendered before the first visit."""
    prefix = scheduler_http.dashboard_prefix(scheduler)
    if prefix is None:
        return
    handlers = {"": _Page, "/state.json": _State, "/report.html": _Report}
    site = {"site": _Site(scheduler, current)}
    routes = [(re.escape(f"{prefix}/{PAGE}{path}"), handler, site) for path, handler in handlers.items()]
    scheduler_http.add_routes(scheduler, PAGE, routes)
    scheduler_http.link_page(scheduler, PAGE)
