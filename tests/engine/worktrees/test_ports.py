"""A port that one run has claimed is not given to another."""

import socket
import subprocess
import sys

from sandrun.engine.worktrees import claims
from sandrun.errors import GitError

OTHER_RUN = """
import sys
from sandrun.engine.worktrees import claims
claims._PORTS = range(int(sys.argv[2]), int(sys.argv[2]) + 1)
with claims.Ports(sys.argv[1]).claim() as port:
    print(port, flush=True)
    input()
"""


def test_a_port_is_free_only_while_no_program_and_no_run_has_it(tmp_path, monkeypatch):
    def is_free():
        try:
            with ports.claim():
                return True
        except GitError:
            return False

    ports = claims.Ports(tmp_path / "ports")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        monkeypatch.setattr(claims, "_PORTS", range(port, port + 1))
        assert not is_free()
    with ports.claim():
        assert not is_free()
    argv = [sys.executable, "-c", OTHER_RUN, tmp_path / "ports", str(port)]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert int(other.stdout.readline()) == port and not is_free()
        other.kill()
    assert is_free()
    ports.close()
