"""Runs in a new network namespace, hands sockets that listen there to the runner, and becomes the command.

A socket stays in the namespace that it was made in. So the runner accepts the sandbox's connections itself, and no
forwarder stands between the keeper and the command. Usage: launcher.py SOCKET ADDRESS:PORT,... PROGRAM ARGUMENT...
"""

import _signal  # type: ignore[import-not-found]
import _socket  # The wrappers `signal` and `socket` take longer to import than all the rest takes to run.
import os
import sys


def _listen(address: str, port: int) -> _socket.socket:
    listener = _socket.socket(_socket.AF_INET6 if ":" in address else _socket.AF_INET)
    listener.bind((address, port))
    listener.listen(_socket.SOMAXCONN)
    return listener


def main(handover: str, services: str, *argv: str) -> None:
    # Python changes both its variables and its signals as it starts. The command must get the originals.
    with open("/proc/self/environ", "rb") as file:
        env = dict(each.split(b"=", 1) for each in file.read().split(b"\0") if b"=" in each)
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
        _signal.signal(number, _signal.SIG_DFL)
    listeners = []
    no_proxy = b"localhost,127.0.0.1,::1"
    for service in filter(None, services.split(",")):
        address, _, port = service.rpartition(":")
        try:
            listeners.append(_listen(address, int(port)))
        except PermissionError:  # A port below 1024 is reached through the proxy.
            no_proxy = b""
        except OSError:
            if address != "::1":  # The system may have no IPv6.
                raise
    proxy = _listen("127.0.0.1", 0)
    url = b"http://127.0.0.1:%d" % proxy.getsockname()[1]
    for name, value in {b"http_proxy": url, b"https_proxy": url, b"all_proxy": url, b"no_proxy": no_proxy}.items():
        env[name] = env[name.upper()] = value
    env[b"NODE_USE_ENV_PROXY"] = b"1"
    runner = _socket.socket(_socket.AF_UNIX)
    runner.connect(handover)
    descriptors = b"".join(each.fileno().to_bytes(4, sys.byteorder) for each in (proxy, *listeners))
    runner.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors)])
    os.execve(argv[0], argv, env)


if __name__ == "__main__":
    main(*sys.argv[1:])
