"""A script that runs a command beside a few servers, in a namespace that has only loopback and its own /etc/hosts.

Each server answers with its address, the Host header and the target, and logs the same to $SIDE/served.
"""

import hashlib
import os
import socket
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

HOSTS = """
127.0.0.1 localhost model.test rebound.test
127.0.0.2 allowed.test other.test a.wild.test wild.test
127.0.0.3 elsewhere.test
"""
PLAIN = [("127.0.0.2", 8080), ("127.0.0.2", 8081), ("127.0.0.3", 8080), ("127.0.0.1", 8080), ("127.0.0.1", 8082)]
PLAIN += [("127.0.0.1", 80), ("::1", 8083)]
SECURE = ("127.0.0.2", 8443)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        address, port = self.server.server_address[:2]
        words = [f"{address}:{port}", self.headers["Host"], self.path, self.headers["Proxy-Authorization"]]
        line = " ".join(filter(None, words)) + "\n"
        with open(Path(os.environ["SIDE"], "served"), "a") as log:
            log.write(line)
        if self.command == "CONNECT":
            self.send_response(200)
            self.end_headers()
            return
        if self.headers["Upgrade"]:
            self.wfile.write(b"HTTP/1.1 101 Switching\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n")
            self.wfile.write(self.rfile.readline().upper())
            self.close_connection = True
            return
        body = line.encode()
        if self.command == "POST":
            body = hashlib.md5(self.rfile.read(int(self.headers["Content-Length"]))).hexdigest().encode()
        elif self.path == "/large":
            body = bytes(20_000_000)
        self.send_response(302 if self.path == "/redirect" else 200)
        self.send_header("Location", "http://other.test:8080/redirected")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_CONNECT = do_GET

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 512


class Server6(Server):
    address_family = socket.AF_INET6


def serve(address, tls=None):
    server = (Server6 if ":" in address[0] else Server)(address, Handler)
    server.handle_error = lambda *_: None
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    threading.Thread(target=server.serve_forever, daemon=True).start()


def main(*command):
    from mock_model import bring_loopback_up

    bring_loopback_up()
    side = Path(os.environ["SIDE"])
    for name, text in {"hosts": HOSTS, "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n"}.items():
        (side / name).write_text(text)
        subprocess.run(["mount", "--bind", side / name, f"/etc/{name}"], check=True)
    (side / "served").write_text("")
    for address in PLAIN:
        serve(address)
    if (side / "key.pem").exists():
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain("cert.pem", side / "key.pem")
        serve(SECURE, tls)
    return subprocess.run(command).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
