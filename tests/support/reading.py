"""Short ways for tests to reach storage, and a server that gives canned answers."""

import threading
import traceback
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

from dask_weights.progress import RETRY, TaskContext
from dask_weights.storage.base import Policy
from dask_weights.storage.sources import connect, locate

MiB = 1 << 20
DATA = np.random.default_rng(0).bytes(3 * MiB + 17)


def policy(fast=True, retries=4, timeout=60, direct=True):
    return Policy(retries, timeout, fast, direct)


def storage_at(url, options=None, **settings):
    return connect(locate(str(url), options, policy(**settings))[0], policy(**settings))


def fetch(storage, obj, start=0, stop=None, context=None, **keywords):
    """A range, read in pieces as a load reads it."""
    stop = obj.size if stop is None else stop
    view = memoryview(bytearray(stop - start))
    with storage.open_range(obj, start, stop, context or TaskContext(), **keywords) as body:
        for at in range(0, len(view), MiB):
            body.readinto(view[at : at + MiB])
    return bytes(view)


def retries(context):
    return {key.removeprefix(RETRY): count for key, count in context.drain().items() if key.startswith(RETRY)}


def everything_in(error):
    """The text of an error and of all that it is chained to, shown or not."""
    text = ""
    while error is not None:
        text += repr(error) + "".join(traceback.format_exception_only(error))
        error = error.__cause__ or error.__context__
    return text


@contextmanager
def canned_server(answer, tls=None):
    """`answer(path, headers)` gives (status, headers, body). The connection closes after each.

    `tls` is the server's SSL context.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self.path, self.headers)
            self.send_response(status)
            for name, value in {"Content-Length": len(body), "Connection": "close", **headers}.items():
                if value is not None:
                    self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
