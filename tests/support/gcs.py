"""A mock of the reading calls of Google Cloud Storage's JSON API."""

import itertools
import json
import re
from contextlib import contextmanager
from urllib.parse import parse_qsl, unquote

from tests.support.reading import canned_server


class GcsServer:
    def __init__(self):
        self._objects, self._generations = {}, itertools.count(1001)

    def pipe_file(self, path, data):
        self._objects[path] = data, str(next(self._generations))

    def answer(self, target, headers):
        path, _, query = target.partition("?")
        query = dict(parse_qsl(query))
        bucket, name = re.fullmatch(r"(?:/download)?/storage/v1/b/([^/]+)/o/?([^/]*)", path).groups()
        if not name:
            return _json(200, self._listing(bucket, query.get("prefix", "")))
        path = f"{bucket}/{unquote(name)}"
        if path not in self._objects:
            return _error(404, "No such object")
        data, generation = self._objects[path]
        if query.get("ifGenerationMatch", generation) != generation:
            return _error(412, "Precondition Failed")
        if query.get("alt") != "media":
            return _json(200, self._record(path))
        head = {"x-goog-generation": generation, "ETag": "the same for all"}
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", headers.get("Range", ""))):
            return 200, head, data
        start, last = int(asked[1]), min(int(asked[2]), len(data) - 1)
        if start > last:
            return _error(416, "Request range not satisfiable")
        return 206, head | {"Content-Range": f"bytes {start}-{last}/{len(data)}"}, data[start : last + 1]

    def _record(self, path):
        (bucket, _, name), (data, generation) = path.partition("/"), self._objects[path]
        kind = "storage#object"
        return {
            "kind": kind,
            "bucket": bucket,
            "name": name,
            "size": str(len(data)),
            "generation": generation,
        }

    def _listing(self, bucket, prefix):
        folder = f"{bucket}/{prefix}"
        below = [path.removeprefix(folder) for path in self._objects if path.startswith(folder)]
        return {
            "kind": "storage#objects",
            "items": [self._record(folder + name) for name in below if "/" not in name],
            "prefixes": sorted({f"{prefix}{name.partition('/')[0]}/" for name in below if "/" in name}),
        }


@contextmanager
def gcs_server():
    server = GcsServer()
    with canned_server(server.answer) as server.url:
        yield server


def _json(status, record):
    return status, {"Content-Type": "application/json"}, json.dumps(record).encode()


def _error(status, message):
    return _json(status, {"error": {"code": status, "message": message}})
