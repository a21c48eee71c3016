"""Runs a command beside a scripted model on loopback. It is meant to be started in a new network namespace.

    mock_model.py SCRIPT.json REQUESTS.jsonl COMMAND...

The script lists the model's turns, of which the last repeats. With no turns, nothing listens. A turn is one of:

    {"text": ...} or {"tool": [NAME, ARGUMENTS]}
    {"text": ..., "stop": REASON}                 ends for another reason; Messages and Chat Completions only
    {"fault": NAME}                               as the API that was asked words it; see faults/
    {"fault": "usage_limit", "resets_in": 3600}
    {"status": 429, "body": {...}, "headers": {...}}
    {"events": [...]}                             a stream, event by event

A text or a tool may come with `"window": [CALLS, SECONDS]`: after that many answers, the limit is spent for that long.
A tool may come with `"find": [REGEX, N]`: `<found>` in its arguments is then that match's group in the request's JSON.
"""

import fcntl
import importlib
import itertools
import json
import re
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PORT = 18080
KEY_HEADERS = ("Authorization", "X-Api-Key", "X-Goog-Api-Key")
BAD_KEY = "the mock does not accept this key"
_MAKERS = {"anthropic": "anthropic", "responses": "openai", "chat": "openai", "gemini": "gemini"}


def bring_loopback_up():
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == [], "not isolated"
    set_interface_flags, up = 0x8914, 1
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, set_interface_flags, struct.pack("16sH22x", b"lo", up))


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.send(404, "application/json", json.dumps({"error": {"message": "the mock has no such route"}}))

    def do_POST(self):
        from model_apis import BY_PATH, stopping

        request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        api = next((api for ending, api in BY_PATH.items() if self.path.split("?")[0].endswith(ending)), None)
        if api is None:
            self.do_GET()
            return
        with self.server.lock, self.server.requests.open("a") as log:
            serial = next(self.server.serials)
            log.write(json.dumps(request) + "\n")
            with self.server.requests.with_name("keys").open("a") as keys:
                print(*filter(None, map(self.headers.get, KEY_HEADERS)), file=keys)
        turn = self.server.turns[min(serial, len(self.server.turns) - 1)]
        if "find" in turn:
            pattern, number = turn["find"]
            found = list(re.finditer(pattern, json.dumps(request)))[number]
            turn = json.loads(json.dumps(turn).replace("<found>", found[found.lastindex]))
        faults = importlib.import_module(f"faults.{_MAKERS[api.__name__]}")
        resets_at = self.spent_until(*turn["window"]) if "window" in turn else None
        if resets_at or turn.get("fault") == "usage_limit":
            turn = faults.usage_limit(resets_at or int(time.time()) + turn["resets_in"])
        elif "fault" in turn:
            turn = faults.FAULTS[turn["fault"]]
        with self.server.lock, self.server.requests.with_name("answers").open("a") as answers:
            print(time.time(), turn.get("status", 200), file=answers)
        if status := turn.get("status"):
            error = {"type": "authentication_error", "code": status, "status": "UNAUTHENTICATED", "message": BAD_KEY}
            body = turn.get("body", {"type": "error", "error": error})
            self.send(status, "application/json", json.dumps(body), turn.get("headers"))
            return
        events = turn.get("events") or api(serial, request.get("model", "mock"), turn.get("text"), turn.get("tool"))
        if "stop" in turn:
            events = stopping(events, turn["stop"])
        self.send(200, "text/event-stream", "".join(map(server_sent, events)), turn.get("headers"))

    def spent_until(self, calls, seconds):
        server = self.server
        with server.lock:
            if server.resets_at and time.time() >= server.resets_at:
                server.answered, server.resets_at = 0, None
            if server.answered >= calls:
                server.resets_at = server.resets_at or int(time.time()) + seconds
            server.answered += 1
            return server.resets_at

    def send(self, status, content_type, body, headers=None):
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in {"Content-Type": content_type, **(headers or {})}.items():
                self.send_header(name, str(value))
            self.send_header("Content-Length", str(len(body.encode())))
            self.end_headers()
            self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def server_sent(event):
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


def main(script, requests, *command):
    bring_loopback_up()
    if turns := json.loads(Path(script).read_text()):
        server = ThreadingHTTPServer(("127.0.0.1", PORT), Handler)
        server.turns, server.requests = turns, Path(requests)
        server.serials, server.lock = itertools.count(), threading.Lock()
        server.answered, server.resets_at = 0, None
        server.handle_error = lambda *_: None  # The CLIs drop their idle connections.
        threading.Thread(target=server.serve_forever, daemon=True).start()
    return subprocess.run(command).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
