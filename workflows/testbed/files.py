"""The process behind `servers.http_server`."""

import json
import os
import re
import ssl
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        parts = unquote(self.path.partition("?")[0]).split("/")
        path = os.path.join(self.server.folder, *parts)
        if ".." in parts or not os.path.isfile(path):
            return self.answer(404, 0, {})
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            code, start, stop, size = 200, 0, status.st_size, status.st_size
            headers = {"ETag": f'"{status.st_ino}-{size}-{status.st_mtime_ns}"', "Accept-Ranges": "bytes"}
            if asked := re.fullmatch(r"bytes=(\d+)-(\d*)|bytes=-(\d+)", self.headers.get("Range", "")):
                start = max(0, size - int(asked[3])) if asked[3] else int(asked[1])
                code, stop = 206, min(size, int(asked[2]) + 1) if asked[2] else size
                if start >= stop:
                    return self.answer(416, 0, headers | {"Content-Range": f"bytes */{size}"})
                headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
            self.answer(code, stop - start, headers)
            if self.command == "GET" and stop > start:
                self.close_connection |= self.connection.sendfile(file, start, stop - start) < stop - start

    do_HEAD = do_GET

    def answer(self, code, length, headers):
        self.send_response(code)
        for name, value in {**headers, "Content-Length": length}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), OSError):  # clients hang up all the time
            super().handle_error(request, address)


def main(folder, certificate=None):
    server = Server(("127.0.0.1", 0), Handler)
    server.folder = folder
    if certificate:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate)
        server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
