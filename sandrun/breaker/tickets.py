"""One provider's `limits` across runs: the calls under way, the line of those that wait, and the last minute's starts.

A call and a waiter are each a locked file, so both end with their run, however it dies.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from sandrun.breaker.shared_files import FOLDER, exclusively, is_locked, open_private, read_json, write_json
from sandrun.disk import try_lock
from sandrun.records.store import RunFolder
from sandrun.workflow.options import ProviderLimits

WINDOW_SECONDS = 61
"""A minute, and a second for a CLI that is slow to start."""
_ASLEEP_SECONDS = 5
_LOCK_SECONDS = 0.25


class Ticket:
    """One call's claim: first to a rank in the line, then to a place."""

    def __init__(self, home: Path, provider: str, limits: ProviderLimits, run_id: str) -> None:
        self._home, self._folder, self._limits = home, home / FOLDER / f"limits-{provider}", limits
        self._suffix = f"{os.urandom(6).hex()}.{run_id}"
        self._rank: int | None = None
        self._held: tuple[Path, int] | None = None

    def obstacle(self, takes_place: bool) -> str | None:
        """What the call must wait for, in line. With none it has a place, if `takes_place`. May raise OSError."""
        try:
            with exclusively(self._folder, _LOCK_SECONDS):
                names = sorted(os.listdir(self._folder))
                line = [name for name in names if name.startswith("wait.")]
                starts = self._recent_starts()
                if obstacle := self._reached_limit(names, starts) or self._earlier_waiter(line):
                    self._stand_in(line)
                elif takes_place:
                    self._hold(f"call.{self._suffix}")
                    write_json(self._folder / "starts", [*starts, time.time()])
                return obstacle
        except TimeoutError:
            return f"another run holds {self._folder / 'mutex'}"

    def release(self) -> None:
        """Gives up its place, or steps out of the line. It keeps its rank."""
        if self._held:
            (file, descriptor), self._held = self._held, None
            with suppress(OSError):
                os.close(descriptor)  # First, as NFS keeps an open file under another name.
            with suppress(OSError):
                file.unlink()

    def _hold(self, name: str) -> None:
        self.release()
        self._held = self._folder / name, open_private(self._folder / name)
        try_lock(self._held[1])

    def _stand_in(self, line: list[str]) -> float:
        """Joins the line, or shows that it is awake. Returns the time by the file system's clock."""
        if self._rank is None:
            ranks = [int(rank) for name in line if (rank := name.split(".")[1]).isdecimal()]
            self._rank = max(ranks, default=0) + 1
        if not self._held or self._held[0].name not in line:
            self._hold(f"wait.{self._rank:012}.{self._suffix}")
            line.append(self._own_name)
        os.utime(file := self._folder / self._own_name)
        return file.stat().st_mtime

    @property
    def _own_name(self) -> str:
        return self._held[0].name if self._held else ""

    def _earlier_waiter(self, line: list[str]) -> str | None:
        now = self._stand_in(line) if line else 0
        for file in (self._folder / name for name in line if name < self._own_name):
            with suppress(FileNotFoundError):
                if not is_locked(file):
                    file.unlink()
                elif abs(now - file.stat().st_mtime) < _ASLEEP_SECONDS:  # A suspended run holds nobody up.
                    return "other calls have waited longer"
        return None

    def _reached_limit(self, names: list[str], starts: list[float]) -> str | None:
        most, per_minute = self._limits.max_parallel, self._limits.per_minute
        calls = sum(self._is_under_way(self._folder / name) for name in names if name.startswith("call."))
        if most and calls >= most:
            return f"max_parallel is {most}"
        return f"per_minute is {per_minute}" if per_minute and len(starts) >= per_minute else None

    def _is_under_way(self, call: Path) -> bool:
        if is_locked(call):
            return True
        # A killed run's CLI has a few seconds' grace, in which the guardian holds this lock.
        run = RunFolder(self._home / "runs" / call.suffix[1:])
        if is_locked(run.path / "processes.lock") and not run.is_live():
            return True
        call.unlink(missing_ok=True)
        return False

    def _recent_starts(self) -> list[float]:
        stored, now = read_json(self._folder / "starts"), time.time()
        starts = [each for each in stored if type(each) is float] if isinstance(stored, list) else []
        if any(each > now for each in starts):  # The clock was set back.
            write_json(self._folder / "starts", starts := [min(each, now) for each in starts])
        return [each for each in starts if each > now - WINDOW_SECONDS]
