"""`http://` and `https://`: builds the request, and follows redirects without giving credentials away."""

from __future__ import annotations

import base64
import ssl
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from dask_weights.errors import ConfigError
from dask_weights.progress import RETRY, TaskContext
from dask_weights.storage.base import Location
from dask_weights.storage.remote.answers import Answer, AnsweredTransport
from dask_weights.storage.remote.sessions import SessionClient
from dask_weights.storage.remote.sockets import SocketClient
from dask_weights.storage.retries import EXPIRED, Fault
from dask_weights.storage.secrets import remember, remember_all

REDIRECTS = (301, 302, 303, 307, 308)
MOST_REDIRECTS = 10
MOST_TARGETS = 1024

_KEPT = "/%:=&?~+!$,;@()*'[]"  # what may stand unescaped in a URL
_FAST_OPTIONS = {"ssl", "block_size", "cache_type", "encoded", "skip_instance_cache"}

Client = SocketClient | SessionClient


def origin_of(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def choose_client(options: Mapping[str, Any], deadline: float, fast: bool) -> Client:
    """The fast client, unless an option is set that only fsspec's session can honour."""
    trust = True if options.get("ssl") is None else options["ssl"]
    understood = options.keys() <= _FAST_OPTIONS and isinstance(trust, bool | str | ssl.SSLContext)
    return SocketClient(deadline, trust) if fast and understood else SessionClient(options, deadline)


def follow(
    client: Client,
    url: str,
    home: str,
    public: Mapping[str, str],
    private: Mapping[str, str],
    context: TaskContext,
) -> tuple[Answer, str]:
    """The final answer and its URL. `private` headers go to the origin of `home` alone."""
    for _ in range(MOST_REDIRECTS):
        foreign = origin_of(url) != origin_of(home)
        answer = client.get(url, public if foreign else {**public, **private}, context, foreign)
        if answer.status not in REDIRECTS or "location" not in answer.headers:
            return answer, url
        try:
            answer.readinto(memoryview(bytearray(4096)))  # which frees the connection
        finally:
            answer.close()
        url = _without_user(urljoin(url, answer.headers["location"]))
        if urlsplit(url).scheme not in ("http", "https"):
            raise Fault("the server redirects to something other than HTTP")
    raise Fault(f"the server redirects more than {MOST_REDIRECTS} times")


def range_headers(byte_range: str | None) -> dict[str, str]:
    headers = {"Accept-Encoding": "identity", "User-Agent": "dask-weights"}
    return headers | {"Range": byte_range} if byte_range else headers


class WebTransport(AnsweredTransport):
    # Only where objects never change: elsewhere a redirect is how a new version gets published.
    remembers_targets = False

    def __init__(self, url: str, client: Client, headers: Mapping[str, str]) -> None:
        self._client, self._private = client, _checked(headers)
        self._root, _, self._query = _without_user(url).partition("?")
        self._targets: dict[str, str] = {}
        parts = urlsplit(url)
        if parts.username is not None:
            user = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
            remember(user)
            self._private.setdefault("Authorization", f"Basic {user}")

    def listdir(self, path: str, context: TaskContext) -> list[str] | None:
        # An index page is only a guess at what a server holds.
        return None

    def hides_absence(self, code: str) -> bool:
        # A URL that is signed for one file is refused for its neighbours.
        return bool(self._query) or super().hides_absence(code)

    def get(self, path: str, byte_range: str | None, context: TaskContext) -> Answer:
        url = self._root + (path and f"/{quote(path)}") + (self._query and f"?{self._query}")
        public = range_headers(byte_range)
        answer, target = follow(
            self._client, self._targets.get(path, url), url, public, self._private, context
        )
        if target != url and answer.status in (400, 401, 403, 410):
            # The target's signature may have run out. A fresh one tells that from a lasting refusal.
            answer.close()
            context.add(RETRY + EXPIRED)
            answer, target = follow(self._client, url, url, public, self._private, context)
        self._targets.pop(path, None)
        if self.remembers_targets and target != url and answer.status in (200, 206):
            if len(self._targets) >= MOST_TARGETS:
                self._targets.clear()
            self._targets[path] = target
        return answer


def web_transport(location: Location, deadline: float, fast: bool) -> WebTransport:
    from fsspec.config import conf

    options = {**conf.get("https", {}), **conf.get("http", {}), **location.options}
    headers = options.pop("headers", None) or {}
    remember_all("", {"headers": headers, **options})
    return WebTransport(location.url, choose_client(options, deadline, fast), headers)


def _checked(headers: Mapping[str, str]) -> dict[str, str]:
    """The libraries would refuse a bad value too, but by quoting it."""
    checked = {str(name).title(): value for name, value in headers.items()}
    for name, value in checked.items():
        if not isinstance(value, str) or not (value.isascii() and value.isprintable()):
            raise ConfigError(f"The header {name!r} must be one line of ASCII. Check for a trailing newline.")
    return {name: value for name, value in checked.items() if name not in ("Range", "Accept-Encoding")}


def _without_user(url: str) -> str:
    parts = urlsplit(url)
    escaped = {"path": quote(parts.path, _KEPT), "query": quote(parts.query, _KEPT), "fragment": ""}
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], **escaped).geturl()
