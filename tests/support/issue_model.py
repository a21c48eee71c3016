"""Like mock_model.py, but it answers claude by the issue that a request is about, so that calls may run side by side.

    issue_model.py SCRIPT.json REQUESTS.jsonl COMMAND...

The script lists rules, and the first whose `if` texts are all in the conversation applies. Its `turns` are the
model's, in order. With `await`, the first is held back until that shell command succeeds. Each answer is logged.
"""

import itertools
import json
import subprocess
import sys
import threading
import time
from http.server import ThreadingHTTPServer
from pathlib import Path

import mock_model
from faults.anthropic import usage_limit
from model_apis import anthropic


class Handler(mock_model.Handler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if not self.path.split("?")[0].endswith("/messages"):
            self.do_GET()
            return
        said = json.dumps(request["messages"])
        rule = next(rule for rule in self.server.rules if all(text in said for text in rule["if"]))
        number = sum(message["role"] == "assistant" for message in request["messages"])
        turn = rule["turns"][number]
        while number == 0 and subprocess.run(rule.get("await", "true"), shell=True).returncode:
            time.sleep(0.1)
        with self.server.lock, self.server.requests.open("a") as log:
            serial = next(self.server.serials)
            print(json.dumps({"issue": rule["issue"], "is_first": number == 0, "turn": turn, "said": said}), file=log)
        if "resets_in" in turn:
            refusal = usage_limit(int(time.time()) + turn["resets_in"])
            self.send(refusal["status"], "application/json", json.dumps(refusal["body"]), refusal["headers"])
        else:
            events = anthropic(serial, request["model"], turn.get("text"), turn.get("tool"))
            self.send(200, "text/event-stream", "".join(map(mock_model.server_sent, events)))


def main(script, requests, *command):
    mock_model.bring_loopback_up()
    server = ThreadingHTTPServer(("127.0.0.1", mock_model.PORT), Handler)
    server.rules, server.requests = json.loads(Path(script).read_text()), Path(requests)
    server.serials, server.lock = itertools.count(), threading.Lock()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return subprocess.run(command).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
