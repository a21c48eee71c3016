"""Enforces one provider's `limits` across runs.

The provider's folder has a file `call.*` for each call under way, a file `wait.RANK.*` for each call in the queue, and
the start times of the last minute in `starts`. A call keeps its file locked, so its claim ends however its run dies.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from sandrun.breaker import FOLDER, exclusively, is_locked, open_private, read_json, write_json
from sandrun.disk import try_lock
from sandrun.records.store import RunFolder
from sandrun.workflow.options import ProviderLimits

WINDOW_SECONDS = 61
"""A minute, and a second for a CLI that is slow to start."""
_SUSPENDED_SECONDS = 5
_LOCK_SECONDS = 0.25


class Ticket:
    """One call's claim: first to a rank in the queue, and then to a place among the calls under way."""

    def __init__(self, home: Path, provider: str, limits: ProviderLimits, run_id: str) -> None:
        self._home = home
        self._folder = home / FOLDER / f"limits-{provider}"
        self._limits = limits
        self._suffix = f"{os.urandom(6).hex()}.{run_id}"
        self._rank: int | None = None
        self._held: tuple[Path, int] | None = None
        """The ticket's own file, and the descriptor that locks it."""

    def obstacle(self, takes_place: bool) -> str | None:
        """Returns what the call must wait for, and keeps it in the queue meanwhile. It may raise OSError.

        None means that the call may start. With `takes_place`, it is then counted as under way.
        """
        try:
            with exclusively(self._folder, _LOCK_SECONDS):
                names = sorted(os.listdir(self._folder))
                queue = [name for name in names if name.startswith("wait.")]
                starts = self._recent_starts()
                obstacle = self._reached_limit(names, starts) or self._earlier_waiter(queue)
                if obstacle:
                    self._stay_in_queue(queue)
                elif takes_place:
                    self._hold(f"call.{self._suffix}")
                    write_json(self._folder / "starts", [*starts, time.time()])
                return obstacle
        except TimeoutError:
            return f"another run holds {self._folder / 'mutex'}"

    def release(self) -> None:
        """Gives up the call's place, or leaves the queue. The ticket keeps its rank."""
        if self._held is None:
            return
        file, descriptor = self._held
        self._held = None
        with suppress(OSError):
            os.close(descriptor)  # This comes first, as NFS would keep an open file under another name.
        with suppress(OSError):
            file.unlink()

    def _hold(self, name: str) -> None:
        self.release()
        file = self._folder / name
        descriptor = open_private(file)
        self._held = (file, descriptor)
        try_lock(descriptor)

    @property
    def _own_name(self) -> str:
        if self._held is None:
            return ""
        file, _ = self._held
        return file.name

    def _stay_in_queue(self, queue: list[str]) -> float:
        """Joins the queue if need be, and touches its file to show that the run is not suspended.

        It returns the present time by the file system's clock, which all machines that share the folder agree on.
        """
        if self._rank is None:
            ranks = [name.split(".")[1] for name in queue]
            self._rank = max((int(rank) for rank in ranks if rank.isdecimal()), default=0) + 1
        if self._own_name not in queue:
            self._hold(f"wait.{self._rank:012}.{self._suffix}")
            queue.append(self._own_name)
        file = self._folder / self._own_name
        os.utime(file)
        return file.stat().st_mtime

    def _earlier_waiter(self, queue: list[str]) -> str | None:
        """Returns a reason to wait if a live call is ahead in the queue. It joins a queue that is not empty."""
        if not queue:
            return None
        now = self._stay_in_queue(queue)
        ahead = [self._folder / name for name in queue if name < self._own_name]
        for file in ahead:
            with suppress(FileNotFoundError):
                if not is_locked(file):
                    file.unlink()
                elif abs(now - file.stat().st_mtime) < _SUSPENDED_SECONDS:  # A suspended run holds nobody up.
                    return "other calls have waited longer"
        return None

    def _reached_limit(self, names: list[str], starts: list[float]) -> str | None:
        limits = self._limits
        calls = [self._folder / name for name in names if name.startswith("call.")]
        under_way = [call for call in calls if self._is_under_way(call)]
        if limits.max_parallel and len(under_way) >= limits.max_parallel:
            return f"max_parallel is {limits.max_parallel}"
        if limits.per_minute and len(starts) >= limits.per_minute:
            return f"per_minute is {limits.per_minute}"
        return None

    def _is_under_way(self, call: Path) -> bool:
        """Returns whether the call's CLI may still be running, and removes the call's file if not."""
        if is_locked(call):
            return True
        # A killed run's CLI has a few seconds' grace, in which the guardian holds this lock.
        run_id = call.suffix.removeprefix(".")
        run = RunFolder(self._home / "runs" / run_id)
        if is_locked(run.path / "processes.lock") and not run.is_live():
            return True
        call.unlink(missing_ok=True)
        return False

    def _recent_starts(self) -> list[float]:
        stored = read_json(self._folder / "starts")
        if not isinstance(stored, list):
            return []
        now = time.time()
        starts = [start for start in stored if type(start) is float]
        if any(start > now for start in starts):  # The clock was set back.
            starts = [min(start, now) for start in starts]
            write_json(self._folder / "starts", starts)
        return [start for start in starts if start > now - WINDOW_SECONDS]
