"""A real HTTP server on loopback, with routes that a test sets."""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@dataclass
class Received:
    method: str
    target: str
    headers: dict
    body: bytes


class Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.requests.append(Received(self.command, self.path, headers, body))
        with suppress(ConnectionError):
            self.server.routes.get(urlsplit(self.path).path, reply(200, "ok"))(self)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = handle_any

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def log_message(self, *_):
        pass


def reply(status, body="", **headers):
    if not isinstance(body, str | bytes):
        body, headers = json.dumps(body), {"Content_Type": "application/json", **headers}
    data = body.encode() if isinstance(body, str) else body

    def route(handler):
        handler.begin(status, {"Content_Length": str(len(data)), **headers})
        handler.wfile.write(data)

    return route


def never_answer(handler):
    handler.server.closing.wait()


class Server(ThreadingHTTPServer):
    def __init__(self, listening=True):
        """One that is not listening holds its port and refuses connections, until `listen`."""
        super().__init__(("127.0.0.1", 0), Handler, bind_and_activate=False)
        self.server_bind()
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.routes, self.requests, self.closing = {}, [], threading.Event()
        self._is_listening = False
        if listening:
            self.listen()

    def listen(self):
        self.server_activate()
        self._is_listening = True
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        if self._is_listening:
            self.shutdown()
        self.server_close()
