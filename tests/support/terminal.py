"""A pseudo-terminal with an emulated screen, on which tests see what a person would."""

import fcntl
import os
import pty
import re
import select
import signal
import struct
import termios
from contextlib import suppress

import pyte

from tests.support.project import PATIENCE, wait_for

_REPLIES = {b"c": b"\x1b[?62c", b"5n": b"\x1b[0n", b"6n": b"\x1b[1;1R"}
_QUERY = re.compile(rb"\x1b\[(c|5n|6n)")
_UNFINISHED = re.compile(rb"(?s)(.*?)(\x1b(?:\[[\d;?<>=$]*)?)?")
_UNKNOWN_TO_PYTE = re.compile(rb"\x1b\[(?:[<>=][\d;?]*[a-z]|\?[\d;]*(?:[mnu]|\$p))")


def _take_terminal():
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Tests that were started in the background ignore it.


class Terminal:
    def __init__(self, project, script, columns=80, lines=24, env=None, replies=False):
        """Runs the bash `script` with this as its controlling terminal. With `replies`, it answers queries."""
        self._screen_end, self._program_end = pty.openpty()
        fcntl.ioctl(self._program_end, termios.TIOCSWINSZ, struct.pack("HHHH", lines, columns, 0, 0))
        self.screen = pyte.HistoryScreen(columns, lines, history=10_000)
        self._replies = replies
        self._stream = pyte.ByteStream(self.screen)
        self._cut_off = b""
        self._before = self._settings()
        self.printed = b""
        self._process = project.start(
            *("bash", "-c", script),
            **dict.fromkeys(("stdin", "stdout", "stderr"), self._program_end),
            env={"TERM": "xterm", **(env or {})},
            start_new_session=True,
            preexec_fn=_take_terminal,
        )

    def _settings(self):
        return termios.tcgetattr(self._program_end), set(self.screen.mode), self.screen.cursor.hidden

    def _read(self):
        with suppress(OSError):
            while select.select([self._screen_end], [], [], 0.02)[0]:
                chunk = os.read(self._screen_end, 65536)
                self.printed += chunk
                chunk, self._cut_off = _UNFINISHED.fullmatch(self._cut_off + chunk).groups(b"")
                self._stream.feed(_UNKNOWN_TO_PYTE.sub(b"", chunk))
                for query in _QUERY.findall(chunk) if self._replies else ():
                    self.type(_REPLIES[query])

    @property
    def text(self):
        """The screen, and what has scrolled off it."""
        scrolled = ("".join(line[at].data for at in range(self.screen.columns)) for line in self.screen.history.top)
        return "\n".join(line.rstrip() for line in (*scrolled, *self.screen.display)).strip()

    def read(self):
        self._read()
        return self.text

    @property
    def code(self):
        return self._process.poll()

    def shows(self, *wanted):
        def has_all():
            self._read()
            assert self._process.poll() is None, self.text
            return all(each in self.text for each in wanted)

        wait_for(has_all, explain=lambda: self.text)
        return self.text

    def type(self, keys):
        os.write(self._screen_end, keys)

    def resize(self, columns, lines):
        self.screen.resize(lines, columns)
        fcntl.ioctl(self._program_end, termios.TIOCSWINSZ, struct.pack("HHHH", lines, columns, 0, 0))

    def ends(self, code):
        """It has ended so, and left the terminal as it found it."""
        wait_for(lambda: self._read() or self._process.poll() is not None)
        self._read()
        assert self._process.wait(PATIENCE) == code, self.text
        assert self._settings() == self._before
        os.close(self._screen_end)
        os.close(self._program_end)
        return self.text
