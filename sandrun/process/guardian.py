"""The guardian: a small program that starts a run's commands and ends them, even if the runner is killed.

It forks keepers, each of which runs one command at a time. On Linux a keeper is a subreaper, so whatever the command
starts stays below it, whichever session it moves to. The keeper ends that tree when the command exits, when the runner
asks, or when the runner's end of its socket closes, which the kernel does however the runner dies.

It runs as a script, without site-packages and with next to nothing of sandrun, so that it starts and forks quickly.
"""

import gc
import marshal
import os
import select
import signal
import socket
import sys
from contextlib import suppress

if __name__ == "__main__":
    # Once the package is found, its modules are found through it, and site-packages can stay off the path.
    sys.path.insert(0, __file__.rsplit(os.sep, 3)[0])
    __import__("sandrun")
    del sys.path[0]

from sandrun.process.protocol import KEEPER, LENGTH_BYTES, START
from sandrun.process.tree import (
    ENDING_SIGNALS,
    LISTS_CHILDREN,
    POLL_SECONDS,
    Tree,
    become_subreaper,
    descendants,
    reap,
    receive,
    send,
)


class Guardian:
    """Forks a keeper for each that the runner orders, and ends what a keeper that was killed leaves behind."""

    def __init__(self, requests: socket.socket) -> None:
        self.requests = requests
        self.signals = become_subreaper()
        for number in (signal.SIGCHLD, signal.SIGIO, *ENDING_SIGNALS):  # The keepers inherit this.
            signal.signal(number, lambda *_: None)
        self.keepers: set[int] = set()
        self.has_runner = True
        self.has_strays = False
        """A keeper was killed, and processes of its tree may be left."""

    def serve(self) -> None:
        """Returns once the runner, the keepers and their strays are all gone."""
        while reap(self.on_exit) or self.has_runner:
            if self.has_strays:
                strays = descendants(but=self.keepers)
                send(strays, signal.SIGKILL)
                self.has_strays = bool(strays)
            elif not self.keepers and not self.has_runner:
                return
            self.wait()

    def wait(self) -> None:
        watched = [self.signals]
        if self.has_runner:
            watched.append(self.requests.fileno())
        ready, _, _ = select.select(watched, [], [], POLL_SECONDS if self.has_strays else None)
        if self.signals in ready:
            os.read(self.signals, 4096)
        if self.requests.fileno() in ready:
            self.take_order()

    def on_exit(self, pid: int, exit_code: int) -> None:
        if pid in self.keepers:
            self.keepers.remove(pid)
            # A keeper that was itself killed leaves its tree to us.
            self.has_strays |= exit_code != 0

    def take_order(self) -> None:
        """Reads one order from the runner, and forks a keeper if it asks for one.

        HOLD needs nothing more: its descriptor stays open here, and in every keeper that is forked later.
        """
        order, descriptors = receive(self.requests)
        if not order:
            self.has_runner = False
        elif order == KEEPER:
            with suppress(OSError):
                self.requests.send(KEEPER)
            with suppress(OSError):
                self.keepers.add(self.fork_keeper(descriptors[0]))
            os.close(descriptors[0])

    def fork_keeper(self, control: int) -> int:
        pid = os.fork()
        if pid:
            return pid
        exit_code = 1
        try:
            self.requests.close()
            Keeper(socket.socket(fileno=control)).serve()
            exit_code = 0
        finally:
            os._exit(exit_code)


class Keeper:
    """Runs one command after another, as they come on its socket."""

    def __init__(self, control: socket.socket) -> None:
        self.control = control
        self.signals = become_subreaper()

    def serve(self) -> None:
        while True:
            ready, _, _ = select.select([self.signals, self.control.fileno()], [], [])
            if self.signals in ready:
                os.read(self.signals, 4096)  # With no command, there is nothing for a signal to end.
                continue
            order, streams = receive(self.control)
            if not order or (order == START and not self.run_command(streams)):
                return

    def run_command(self, streams: list[int]) -> bool:
        """Reads a command, runs it and ends its tree. Returns whether the keeper can take another command."""
        length = int.from_bytes(self.read(LENGTH_BYTES))
        request = self.read(length)
        if not length or len(request) < length:
            return False
        *command, delegation, companions = marshal.loads(request)
        tree = self.new_tree(delegation)
        for module, name, arguments in companions:
            kind = getattr(__import__(module, fromlist=[name]), name)
            tree.companions.append(kind(*arguments))
        try:
            tree.start(streams, *command)
            tree.await_ending()
        finally:
            survivors = tree.end()
            for companion in tree.companions:
                companion.stop()
        if survivors:
            tree.tell(f"survivors {' '.join(map(str, survivors))}")
            return False
        tree.tell("free")
        return True

    def new_tree(self, delegation: tuple[str, bytes, list[str], list[str], bool] | None) -> Tree:
        if not delegation:
            return Tree(self.control, self.signals)
        from sandrun.process.delegated import DelegatedTree  # Only a container's keeper needs it.

        return DelegatedTree(self.control, self.signals, *delegation)

    def read(self, length: int) -> bytearray:
        """Reads `length` bytes from the runner, or fewer if the runner is gone."""
        data = bytearray()
        while len(data) < length:
            chunk = self.control.recv(length - len(data))
            if not chunk:
                break
            data += chunk
        return data


if __name__ == "__main__":
    if not LISTS_CHILDREN:
        import site

        site.main()  # This system needs psutil.
    gc.freeze()  # Or a keeper's first collection would copy every page that it shares.
    os.chdir("/")
    Guardian(socket.socket(fileno=int(sys.argv[1]))).serve()
    os._exit(0)
