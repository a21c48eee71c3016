"""Runs an interactive command on a pseudo-terminal of its own, and relays between that and the user's.

The command never holds the user's terminal, so it can neither push input into it nor leave its settings changed.
"""

import asyncio
import fcntl
import os
import re
import select
import sys
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from sandrun.disk import write_all
from sandrun.process.spawn import Command

_KEYBOARD = 0
_SCREEN = 1
_CHUNK_BYTES = 65536
_TAKE_TERMINAL = (
    "import fcntl, os, signal, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); "
    "signal.signal(signal.SIGPIPE, signal.SIG_DFL); signal.signal(signal.SIGXFSZ, signal.SIG_DFL); "
    "os.execvp(sys.argv[1], sys.argv[1:])"
)
# Ctrl-Z is dropped in each keyboard protocol, as no shell is there to bring back a command that suspends itself.
_CTRL_Z = re.compile(rb"\x1a|\x1b\[122[\d:]*;5(?::\d)?u|\x1b\[27;5;122~")
_MODE = re.compile(rb"\x1b\[(?:\?([\d;]{1,40})([hl])|([<>])\d{0,3}u|>4(?:;(\d))?m)")
_LONGEST_MODE = 48
_USUALLY_ON = (b"7", b"25")
"""The modes for wrapping and for showing the cursor."""
_USUALLY_OFF = tuple(b"1 47 1000 1002 1003 1004 1006 1015 1016 1047 1049 2004 2026 2027 2031 2048".split())
"""The modes for cursor keys, the second screen, drawing, and reports of the mouse, focus, pasting, theme and size."""
_ASK_STATUS = b"\x1b[5n"
_STATUS = b"\x1b[0n"
_REPLY_SECONDS = 1.0
_QUIET_SECONDS = 0.1


def taking_terminal(command: Command) -> Command:
    """The same command, which first makes its `terminal` the controlling one. In a sandbox, the back end does that."""
    return replace(command, argv=[sys.executable, "-IS", "-c", _TAKE_TERMINAL, *command.argv])


class Modes:
    """Follows what a program switches on in a terminal, since one that is killed switches nothing off."""

    def __init__(self) -> None:
        self._undo: dict[bytes, bytes] = {}
        self._keyboards = 0
        self._tail = b""

    def feed(self, output: bytes) -> None:
        data = self._tail + output
        end = 0
        for found in _MODE.finditer(data):
            numbers, switch, stack, other_keys = found.groups()
            end = found.end()
            if numbers:
                for number in set(numbers.split(b";")).intersection(_USUALLY_ON + _USUALLY_OFF):
                    self._switch(number, switch)
            elif stack == b">":
                self._keyboards += 1
            elif stack == b"<":
                self._keyboards = max(0, self._keyboards - 1)
            elif other_keys in (None, b"0"):
                self._undo[b"keys"] = b""
            else:
                self._undo[b"keys"] = b"\x1b[>4m"
        self._tail = data[end:][-_LONGEST_MODE:]

    def _switch(self, number: bytes, switch: bytes) -> None:
        usual = b"h" if number in _USUALLY_ON else b"l"
        if switch == usual:
            self._undo[number] = b""
        else:
            self._undo[number] = b"\x1b[?" + number + usual

    @property
    def undoing(self) -> bytes:
        """The escape sequences that put the terminal back as it usually is."""
        keyboards = b"\x1b[<%du" % self._keyboards if self._keyboards else b""
        return keyboards + b"".join(self._undo.values()) + b"\x1b[0m"


class PseudoTerminal:
    """The command's own terminal, which starts with the size and settings of the user's."""

    def __init__(self) -> None:
        self._ours, self.descriptor = os.openpty()
        os.set_blocking(self._ours, False)
        termios.tcsetattr(self.descriptor, termios.TCSANOW, termios.tcgetattr(_KEYBOARD))
        self._modes = Modes()
        self._typed = bytearray()
        self.copy_size()

    def copy_size(self) -> None:
        with suppress(OSError):
            fcntl.ioctl(self._ours, termios.TIOCSWINSZ, fcntl.ioctl(_SCREEN, termios.TIOCGWINSZ, bytes(8)))

    @contextmanager
    def relaying(self) -> Iterator[None]:
        """Passes keys to the command and its output to the screen, and then restores the user's terminal."""
        loop = asyncio.get_running_loop()
        settings = termios.tcgetattr(_KEYBOARD)
        tty.setraw(_KEYBOARD, termios.TCSADRAIN)
        loop.add_reader(_KEYBOARD, self._take_keys)
        loop.add_reader(self._ours, self._show)
        try:
            yield
        finally:
            loop.remove_reader(_KEYBOARD)
            loop.remove_reader(self._ours)
            loop.remove_writer(self._ours)
            with suppress(OSError, termios.error):  # The window may have been closed.
                try:
                    while self._show():
                        pass
                    write_all(_SCREEN, self._modes.undoing)
                    _discard_replies()
                finally:
                    termios.tcsetattr(_KEYBOARD, termios.TCSAFLUSH, settings)

    def _take_keys(self) -> None:
        keys = b""
        with suppress(OSError):
            keys = os.read(_KEYBOARD, _CHUNK_BYTES)
        if not keys:
            asyncio.get_running_loop().remove_reader(_KEYBOARD)
        self._typed += _CTRL_Z.sub(b"", keys)
        asyncio.get_running_loop().add_writer(self._ours, self._pass_keys)

    def _pass_keys(self) -> None:
        """Passes typed keys to the command. It never waits, as the command may be waiting for us to take its output."""
        with suppress(BlockingIOError):
            del self._typed[: os.write(self._ours, self._typed)]
        if not self._typed:
            asyncio.get_running_loop().remove_writer(self._ours)

    def _show(self) -> bool:
        """Copies a chunk of the command's output to the screen, and returns whether there was one."""
        with suppress(OSError):
            output = os.read(self._ours, _CHUNK_BYTES)
            self._modes.feed(output)
            write_all(_SCREEN, output)
            return bool(output)
        return False


def _discard_replies() -> None:
    """Reads the terminal's replies to the command's last questions, which would otherwise be typed into the shell.

    Replies come in order, so the one to a question of our own is the last.
    """
    write_all(_SCREEN, _ASK_STATUS)
    deadline = time.monotonic() + _REPLY_SECONDS
    heard = b""
    while (left := deadline - time.monotonic()) > 0:
        patience = _QUIET_SECONDS if _STATUS in heard else left
        ready, _, _ = select.select([_KEYBOARD], [], [], patience)
        if not ready:
            return
        heard += os.read(_KEYBOARD, _CHUNK_BYTES)
