"""A pseudo-terminal with an emulated screen, on which tests see what a person would."""

import fcntl
import os
import pty
import select
import struct
import termios
from contextlib import suppress

import pyte

from tests.support.project import PATIENCE, wait_for


class Terminal:
    def __init__(self, project, script, columns=80, lines=24, env=None):
        """Runs the bash `script` with this as its controlling terminal."""
        self._screen_end, self._program_end = pty.openpty()
        fcntl.ioctl(self._program_end, termios.TIOCSWINSZ, struct.pack("HHHH", lines, columns, 0, 0))
        self.screen = pyte.HistoryScreen(columns, lines, history=10_000)
        self._stream = pyte.ByteStream(self.screen)
        self._before = self._settings()
        self.printed = b""
        self._process = project.start(
            *("bash", "-c", script),
            **dict.fromkeys(("stdin", "stdout", "stderr"), self._program_end),
            env={"TERM": "xterm", **(env or {})},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def _settings(self):
        return termios.tcgetattr(self._program_end), set(self.screen.mode), self.screen.cursor.hidden

    def _read(self):
        with suppress(OSError):
            while select.select([self._screen_end], [], [], 0.02)[0]:
                chunk = os.read(self._screen_end, 65536)
                self.printed += chunk
                self._stream.feed(chunk)

    @property
    def text(self):
        """The screen, and what has scrolled off it."""
        scrolled = ("".join(line[at].data for at in range(self.screen.columns)) for line in self.screen.history.top)
        return "\n".join(line.rstrip() for line in (*scrolled, *self.screen.display)).strip()

    def shows(self, *wanted):
        def has_all():
            self._read()
            assert self._process.poll() is None, self.text
            return all(each in self.text for each in wanted)

        wait_for(has_all, explain=lambda: self.text)
        return self.text

    def type(self, keys):
        os.write(self._screen_end, keys)

    def ends(self, code):
        """It has ended so, and left the terminal as it found it."""
        wait_for(lambda: self._read() or self._process.poll() is not None)
        self._read()
        assert self._process.wait(PATIENCE) == code, self.text
        assert self._settings() == self._before
        os.close(self._screen_end)
        os.close(self._program_end)
        return self.text
