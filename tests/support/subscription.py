"""A user with a subscription: a real CLI, a dummy login, and one mock that is both the token service and the model.

The mock is an HTTPS proxy that answers every request itself. It listens in a network namespace that has nothing else,
in which the CLIs run. A refresh token works once, and buys the next.
"""

import base64
import itertools
import json
import os
import shlex
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl

from tests.support import mock_model
from tests.support.model_apis import BY_PATH
from tests.support.project import ROOT

ANSWER = "pineapple"
DUE, FRESH = -60, 24 * 3600
"""Seconds until a login's access token expires."""
LOGIN_FILES = {
    "claude": ".claude/.credentials.json",
    "codex": ".codex/auth.json",
    "pi": ".pi/agent/auth.json",
    "opencode": ".local/share/opencode/auth.json",
}
_MODELS = {"pi": "openai-codex/gpt-5.5", "opencode": "openai/gpt-5.5"}
_OWN_ARGUMENTS = {"claude": ["-p"], "codex": ["exec"], "pi": ["-p"], "opencode": ["run"]}
_HOSTS = ("api.anthropic.com", "platform.claude.com", "api.openai.com", "auth.openai.com", "chatgpt.com")
_ACCOUNT = {
    "id": "acc1",
    "plan_type": "plus",
    "workspace_backend_origin": "https://chatgpt.com",
    "account_routing_override": "NO_CONSTRAINT",
}
_SETTINGS = {
    ".codex/config.toml": 'model = "gpt-5.5"\ncheck_for_update_on_startup = false\nanalytics.enabled = false\n'
    'feedback.enabled = false\notel.metrics_exporter = "none"\nfeatures.plugins = false\nfeatures.apps = false\n',
    ".claude.json": '{"oauthAccount": {"accountUuid": "a1", "organizationUuid": "o1"}}',
    ".config/opencode/opencode.json": "{}",
    ".pi/agent/settings.json": "{}",
}
_FOR_A_KEY = ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "OPENCODE_DISABLE_DEFAULT_PLUGINS")
_IN_THE_NAMESPACE = f"""
import os, socket, sys
sys.path.append({str(ROOT)!r})
from tests.support.mock_model import PORT, bring_loopback_up
bring_loopback_up()
with socket.create_server(("127.0.0.1", PORT)) as listener, socket.socket(socket.AF_UNIX) as test:
    test.connect(sys.argv[1])
    socket.send_fds(test, [b"%d" % os.getpid()], [listener.fileno()])
sys.stdin.read()
"""


def refresh_token(serial):
    return f"dummy-refresh-token-{serial}"


def _access_token(maker, serial, expiry):
    if maker == "anthropic":
        return f"sk-ant-oat01-dummy-{serial}-{expiry}"
    plan = {"chatgpt_plan_type": "plus", "chatgpt_account_id": _ACCOUNT["id"], "chatgpt_user_id": "u1"}
    claims = {"sub": "u1", "serial": serial, "exp": expiry, "https://api.openai.com/auth": plan}
    parts = [json.dumps({"alg": "none"}), json.dumps(claims), "signature"]
    return ".".join(base64.urlsafe_b64encode(part.encode()).decode().rstrip("=") for part in parts)


def _certify(folder):
    """Makes ca.pem, and returns what a server needs to pass for all the hosts."""

    def certificate(name, *options):
        new_key = f"-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key -out {name}.pem".split()
        argv = ["openssl", "req", "-x509", "-days", "2", "-subj", f"/CN=throwaway {name}", *new_key, *options]
        subprocess.run(argv, cwd=folder, check=True, capture_output=True)

    names = "subjectAltName=" + ",".join(f"DNS:{host}" for host in _HOSTS)
    certificate("ca", "-addext", "keyUsage=critical,keyCertSign")
    certificate("server", "-addext", "basicConstraints=CA:FALSE", "-addext", names, "-CA", "ca.pem", "-CAkey", "ca.key")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem", folder / "server.key")
    return context


def _announced(events):
    """Unlike codex, pi and OpenCode take an item of the Responses API only after its start and its text."""
    for event in events:
        if event["type"] == "response.output_item.done":
            item = event["item"]
            yield {**event, "type": "response.output_item.added", "item": {**item, "content": [], "arguments": ""}}
            for part in item.get("content", []):
                where = {"item_id": item["id"], "output_index": 0, "content_index": 0}
                yield {"type": "response.content_part.added", **where, "part": {**part, "text": ""}}
                yield {"type": "response.output_text.delta", **where, "delta": part["text"]}
        yield event


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    send, log_message = mock_model.Handler.send, mock_model.Handler.log_message

    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        self.close_connection = True
        with self.server.tls.wrap_socket(self.connection, server_side=True) as tunnel:
            _Handler(tunnel, self.client_address, self.server)

    def do_GET(self):
        if self.path.endswith("/accounts/check"):
            self.reply(200, {"accounts": [_ACCOUNT]})
        else:  # 426 sends a client from WebSockets back to plain requests.
            self.reply(426 if self.headers["Upgrade"] else 404, {"error": {"message": "the mock has no such route"}})

    def do_POST(self):
        body, path = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.path.split("?")[0]
        if path.endswith("/token"):
            self.renew(json.loads(body) if body.startswith(b"{") else dict(parse_qsl(body.decode())))
        elif api := next((api for ending, api in BY_PATH.items() if path.endswith(ending)), None):
            self.answer(api)
        else:
            self.do_GET()

    def renew(self, request):
        service, maker = self.server, "openai" if "openai" in self.headers["Host"] else "anthropic"
        if service.cannot_renew:
            self.reply(503, {"error": "server_error"})
            return
        with service.lock:
            is_granted = request["refresh_token"] == refresh_token(service.renewals)
            service.renewals += is_granted
            service.refusals += not is_granted
        if not is_granted:
            reused = {"type": "invalid_request_error", "code": "refresh_token_reused", "message": "Already used."}
            self.reply(*((401, {"error": reused}) if maker == "openai" else (400, {"error": "invalid_grant"})))
            return
        service.before_granting()
        token = service.issue(maker, FRESH)
        tokens = {"access_token": token, "id_token": token, "refresh_token": refresh_token(service.renewals)}
        self.reply(200, {**tokens, "expires_in": FRESH, "token_type": "Bearer", "scope": "user:inference user:profile"})

    def answer(self, api):
        service = self.server
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if token != service.access_token or time.time() > service.expiry:
            error = {"type": "authentication_error", "code": "token_expired", "message": "The token has expired."}
            self.reply(401, {"type": "error", "error": error})
            return
        with service.lock:
            turn = service.turns.pop(0) if service.turns else {"text": ANSWER}
        events = _announced(api(next(service.serials), "mock", turn.get("text"), turn.get("tool")))
        self.send(200, "text/event-stream", "".join(map(mock_model.server_sent, events)))

    def reply(self, status, body):
        self.send(status, "application/json", json.dumps(body))


class Service(ThreadingHTTPServer):
    def __init__(self, listener, folder):
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.tls = listener, _certify(folder)
        self.lock, self.serials = threading.Lock(), itertools.count()
        self.renewals = self.refusals = self.expiry = 0
        self.access_token = None
        self.cannot_renew = False
        self.turns = []
        """What the model does next. After these it gives ANSWER."""
        self.before_granting = lambda: None
        """Is called once the old refresh token is spent."""

    def issue(self, maker, seconds):
        self.expiry = int(time.time()) + seconds
        self.access_token = _access_token(maker, self.renewals, self.expiry)
        return self.access_token

    def handle_error(self, request, client_address):
        if not isinstance(sys.exc_info()[1], OSError):  # A CLI may hang up, or ask for another host.
            super().handle_error(request, client_address)


class Subscriber:
    """Sets `cli` up for a subscription in place of a key. Use it as a context manager."""

    def __init__(self, cli):
        self.cli, self.project = cli, cli.project
        self.file = cli.home / LOGIN_FILES[cli.name]
        for name, text in _SETTINGS.items():
            (cli.home / name).write_text(text)
        (cli.home / ".pi/agent/models.json").unlink()
        authority = str(self.project.side / "ca.pem")
        self.env = {name: value for name, value in cli.env.items() if name not in _FOR_A_KEY}
        self.env |= {"NODE_EXTRA_CA_CERTS": authority, "SSL_CERT_FILE": authority, "NO_PROXY": "localhost,127.0.0.1"}
        self.env["HTTPS_PROXY"] = f"http://127.0.0.1:{mock_model.PORT}"

    def __enter__(self):
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as door:  # Its path must be short.
            door.bind(path := str(Path(folder, "door")))
            door.listen()
            door.settimeout(60)
            argv = [*self.cli.unshare, sys.executable, "-c", _IN_THE_NAMESPACE, path]
            self._namespace = self.project.start(*argv, stdin=subprocess.PIPE)
            with door.accept()[0] as holder:
                pid, (listener,), _, _ = socket.recv_fds(holder, 32, 1)
        self._joining = ["nsenter", f"--net=/proc/{int(pid)}/ns/net"]
        if self.cli.unshare[1] == "unshare":  # Only Podman joins it, as for any CliInImage.
            podman = shutil.which("podman")
            self.project.program("podman", f'exec {podman} unshare {shlex.join(self._joining)} {podman} "$@"')
            self._joining = []
        elif os.geteuid():
            self._joining += [f"--user=/proc/{int(pid)}/ns/user", "--preserve-credentials"]
        self.service = Service(socket.socket(fileno=listener), self.project.side)
        threading.Thread(target=self.service.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.service.shutdown()
        self.service.server_close()
        self.project.finish(self._namespace)

    def log_in(self, seconds_left):
        name, service = self.cli.name, self.service
        access = service.issue("anthropic" if name == "claude" else "openai", seconds_left)
        refresh, expires = refresh_token(service.renewals), service.expiry * 1000
        if name == "claude":
            tokens = {"accessToken": access, "refreshToken": refresh, "expiresAt": expires}
            login = {"claudeAiOauth": {**tokens, "scopes": ["user:inference"], "subscriptionType": "max"}}
        elif name == "codex":
            tokens = {"id_token": access, "access_token": access, "refresh_token": refresh, "account_id": "acc1"}
            login = {"auth_mode": "chatgpt", "tokens": tokens, "last_refresh": time.strftime("%FT%TZ", time.gmtime())}
        else:
            entry = {"type": "oauth", "access": access, "refresh": refresh, "expires": expires, "accountId": "acc1"}
            login = {_MODELS[name].partition("/")[0]: entry}
        self.file.parent.mkdir(parents=True, exist_ok=True)
        self.file.write_text(json.dumps(login))
        self.file.chmod(0o600)

    @property
    def is_logged_in(self):
        """Whether the user's own file has the only tokens that still work."""
        held = self.file.read_text()
        return f'"{refresh_token(self.service.renewals)}"' in held and f'"{self.service.access_token}"' in held

    def node(self, **keys):
        model = {"model": _MODELS[self.cli.name]} if self.cli.name in _MODELS else {}
        return {"agent": self.cli.name, "prompt": "Hello.", "needs": [], **model, **keys}

    def start(self, nodes, sandbox, name="flow.yaml"):
        flow = self.project.side / name
        flow.write_text(json.dumps({"sandbox": sandbox, "nodes": nodes}))
        return self.project.start(*self._joining, "sandrun", "run", flow, "--json", env=self.env)

    def run(self, nodes, sandbox):
        return self.project.finish(self.start(nodes, sandbox))

    def start_own_cli(self):
        name = self.cli.name
        model = ["--model", _MODELS[name]] if name in _MODELS else []
        return self.project.start(*self._joining, name, *_OWN_ARGUMENTS[name], *model, "Hello.", env=self.env)
