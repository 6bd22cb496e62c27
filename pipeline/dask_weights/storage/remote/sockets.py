"""The fast HTTP client: kept-alive connections whose bodies go from the socket to the caller's memory."""

from __future__ import annotations

import functools
import http.client
import io
import os
import select
import socket
import ssl
import struct
import threading
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from dask_weights.progress import TaskContext
from dask_weights.storage.remote.answers import Answer
from dask_weights.storage.retries import STOP_POLL, TIMEOUT, Fault

MOST_IDLE = 64
IDLE_SECONDS = 15.0  # servers and address translators drop quiet connections, often without a word
LEAST_PROGRESS = 64 << 10  # an answer that brings less within a deadline counts as stalled
_BUFFER = 4096

Trust = bool | str | ssl.SSLContext  # whether to verify, or a CA bundle, or a tls


@functools.lru_cache(maxsize=8)
def tls_context(trust: Trust) -> ssl.SSLContext:
    if isinstance(trust, ssl.SSLContext):
        return trust
    if isinstance(trust, str):
        return ssl.create_default_context(**{"capath" if os.path.isdir(trust) else "cafile": trust})  # type: ignore[arg-type]
    tls = ssl.create_default_context()
    if not trust:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    return tls


class SocketClient:
    def __init__(self, deadline: float, trust: Trust = True) -> None:
        self._deadline, self._trust = deadline, trust

    def get(
        self, url: str, headers: Mapping[str, str], context: TaskContext, foreign: bool = False
    ) -> Answer:
        """One GET; a redirect is returned, not followed."""
        parts = urlsplit(url)
        # The process is part of the key because a forked child must not share its parent's sockets.
        key = (os.getpid(), parts.scheme, parts.netloc, self._trust)
        connection = _pool.take(key) or self._open(parts.scheme, parts.netloc)
        try:
            connection.response_class = lambda sock, method=None: http.client.HTTPResponse(  # type: ignore[assignment]
                _Receiver(sock, self._deadline, context),  # type: ignore[arg-type]
                method=method,
            )
            connection.request("GET", parts.path + "?" * bool(parts.query) + parts.query, headers=headers)
            return _SocketAnswer(key, connection, connection.getresponse())
        except BaseException:
            connection.close()
            raise

    def _open(self, scheme: str, host: str) -> http.client.HTTPConnection:
        if scheme == "https":
            secure = http.client.HTTPSConnection(
                host, timeout=self._deadline, context=tls_context(self._trust)
            )
            secure.connect()
            secure.sock.settimeout(STOP_POLL)
            return secure
        plain = http.client.HTTPConnection(host, timeout=self._deadline)
        plain.connect()
        # Python's own timeouts make a socket non-blocking, which costs a call for every few packets.
        plain.sock.settimeout(None)
        plain.sock.setsockopt(
            socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, int(STOP_POLL * 1e6))
        )
        return plain


class _Receiver(io.RawIOBase):
    """The socket as `http.client` reads it, under a deadline and with an eye on the stop flag."""

    def __init__(self, sock: socket.socket, deadline: float, context: TaskContext) -> None:
        self._sock, self._deadline, self._context = sock, deadline, context
        # Keeps the socket open when `http.client` closes the connection ahead of the last body.
        self._hold = sock.makefile("rb", buffering=0)
        self._flags = 0 if isinstance(sock, ssl.SSLSocket) else socket.MSG_WAITALL
        self._waited, self._received = 0.0, 0

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self, _BUFFER)

    def readable(self) -> bool:
        return True

    def readinto(self, view: Any) -> int:
        # More than the buffer is only asked for when the body is known to hold that much.
        flags = self._flags if len(view) > _BUFFER else 0
        while True:
            began = time.monotonic()
            try:
                count = self._sock.recv_into(view, 0, flags)
            except (BlockingIOError, TimeoutError):
                count = None
            self._received += count or 0
            self._waited += time.monotonic() - began
            if self._received >= LEAST_PROGRESS:
                self._waited, self._received = 0.0, 0
            self._context.check()
            if self._waited > self._deadline:
                raise Fault(f"the server stalled for {self._deadline:g} s", TIMEOUT)
            if count is not None:
                return count

    def close(self) -> None:
        self._hold.close()
        super().close()


class _SocketAnswer:
    def __init__(
        self, key: tuple, connection: http.client.HTTPConnection, response: http.client.HTTPResponse
    ):
        self.status = response.status
        self.headers = {name.lower(): value for name, value in response.getheaders()}
        self._key, self._response = key, response
        self._connection: http.client.HTTPConnection | None = connection

    def readinto(self, view: memoryview) -> int:
        return self._response.readinto(view)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is None:
            return
        reusable = self._response.length == 0 and not self._response.will_close
        self._response.close()
        if reusable:
            _pool.give(self._key, connection)
        else:
            connection.close()


class _Pool:
    """The idle connections of the whole process, so that their number has one bound."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[tuple[tuple, float, http.client.HTTPConnection]] = []

    def take(self, key: tuple) -> http.client.HTTPConnection | None:
        with self._lock:
            while self._idle and self._idle[0][1] < time.monotonic() - IDLE_SECONDS:
                self._idle.pop(0)[2].close()
            for position in reversed(range(len(self._idle))):
                if self._idle[position][0] == key:
                    connection = self._idle.pop(position)[2]
                    if _is_quiet(connection.sock):
                        return connection
                    connection.close()
        return None

    def give(self, key: tuple, connection: http.client.HTTPConnection) -> None:
        with self._lock:
            self._idle.append((key, time.monotonic(), connection))
            if len(self._idle) > MOST_IDLE:
                self._idle.pop(0)[2].close()


def _is_quiet(sock: socket.socket) -> bool:
    """An idle connection that has something to read was closed by the server."""
    poller = select.poll()
    poller.register(sock, select.POLLIN)
    return not poller.poll(0)


_pool = _Pool()
