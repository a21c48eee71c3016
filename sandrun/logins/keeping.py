"""What a call's keeper does for the CLI's login. A keeper outlives a runner that is killed, so no renewal dies with it.

The user's own file cannot be shown to a sandbox. Most CLIs save it by a rename, under a lock beside it, which takes a
writable folder, and that folder holds their settings too. So each sandboxed call gets a folder with a copy. While the
call runs, its renewals are carried out to the user's file, and changes to that file are carried in. The CLI's lock is
mirrored in both directions, so all sandboxes and the user's own CLI wait for each other as if they shared the folder.

A keeper loads this module, so it imports little.
"""

import fcntl
import json
import os
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from sandrun.disk import PRIVATE_FILE, PRIVATE_FOLDER, remove_tree, try_lock
from sandrun.logins.tokens import due_tokens, parse, read_login, take_renewals
from sandrun.process.guardian import Companion

COPIES_FOLDER = "logins"
"""In $SANDRUN_HOME, beside the runs, as no copy may be part of a record."""
SHOWN = "cli"
"""The part of a copy's folder that its sandbox sees."""
RENEWAL_SECONDS = 20.0
"""How long a CLI may take to start and renew. One that has not done so by then is not using that login."""
POLL_SECONDS, POLL_SECONDS_IF_DUE = 0.5, 0.02

_NOTE = "agreed.json"
_LONGEST_LOGIN_BYTES = 1024 * 1024
_STALE_LOCK_SECONDS = 60
_UNUSED_FOLDER_SECONDS = 3600


class DueLogin(Companion):
    """A CLI renews a login that is due at its next request. Ended just then, it would lose the new tokens."""

    def __init__(self, file: str, entries: list[str], renews_at_start: bool) -> None:
        self._file, self._entries, self._renews_at_start = Path(file), entries, renews_at_start
        self._started = time.time()

    def is_at_risk(self) -> bool:
        """A token that had expired before the call, and that the call has not renewed soon, is not in use."""
        is_starting = self._renews_at_start and time.time() < self._started + RENEWAL_SECONDS
        expiries = due_tokens(read_login(self._file), self._entries).values()
        return any(is_starting or expiry > self._started for expiry in expiries)


class LoginCopy(Companion):
    def __init__(self, folder: str, files: list[str], entries: list[str], lock: str | None) -> None:
        self._folder, self._files, self._entries = Path(folder), list(map(Path, files)), entries
        self._lock = _MirroredLock(Path(lock), self._folder / SHOWN / Path(lock).name) if lock else None
        self._agreed: dict[Path, bytes] = {}
        """For each of the user's files, what it held when it was last copied."""
        self._held = ExitStack()

    def start(self) -> None:
        for folder in (self._folder, self._folder / SHOWN):
            folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
        in_use = self._held.enter_context(_opened(self._folder / "lock", os.O_RDWR | os.O_CREAT))
        fcntl.flock(in_use, fcntl.LOCK_EX)
        for file in self._files:
            self._copy_in(file, file.read_bytes())
        for folder in (self._folder / SHOWN, self._files[0].parent):
            self._wake_at_changes_in(folder)
        self.step()

    def step(self) -> float:
        with suppress(OSError):  # The next step tries again.
            if self._lock:
                with self._lock.mirroring():
                    self._exchange()
            else:
                self._exchange()
        logins = (parse(content) or {} for content in self._agreed.values())
        if any(due_tokens(login, self._entries) for login in logins) or (self._lock and self._lock.is_taken):
            return POLL_SECONDS_IF_DUE
        return POLL_SECONDS

    def is_at_risk(self) -> bool:
        return bool(self._lock and self._lock.is_taken_inside())

    def stop(self) -> None:
        with suppress(OSError):  # The folder then stays, for `recover_copies`.
            _close_copy(self._folder, self._agreed)
        if self._lock:
            self._lock.release()
        self._held.close()

    def _wake_at_changes_in(self, folder: Path) -> None:
        """Linux then sends SIGIO, which starts the next step. So a lock is mirrored before a rival can take it."""
        if sys.platform == "linux":
            with suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                self._held.callback(os.close, descriptor)
                fcntl.fcntl(descriptor, fcntl.F_NOTIFY, fcntl.DN_CREATE | fcntl.DN_DELETE | fcntl.DN_MULTISHOT)

    def _exchange(self) -> None:
        for file, agreed in list(self._agreed.items()):
            _carry_out(self._folder / SHOWN / file.name, agreed, file)
            content = file.read_bytes()
            # A CLI that holds the lock is about to save, and must find the file as it read it.
            if content != agreed and parse(content) is not None and not self.is_at_risk():
                self._copy_in(file, content)

    def _copy_in(self, file: Path, content: bytes) -> None:
        with _opened(self._folder / SHOWN / file.name, os.O_RDWR | os.O_CREAT) as copy:
            _overwrite(copy, content)
        self._agreed[file] = content
        note = {str(each): os.fsdecode(agreed) for each, agreed in self._agreed.items()}
        with _opened(self._folder / _NOTE, os.O_RDWR | os.O_CREAT) as descriptor:
            _overwrite(descriptor, json.dumps(note).encode())


def recover_copies(store: Path) -> None:
    """Saves the renewals in the copies whose keepers were killed, and removes those copies."""
    for folder in store.glob("[!.]*"):
        with suppress(OSError, ValueError):
            if (folder / _NOTE).exists():
                with _opened(folder / "lock", os.O_RDWR) as lock:
                    if try_lock(lock):
                        note = json.loads((folder / _NOTE).read_bytes())
                        _close_copy(folder, {Path(file): os.fsencode(agreed) for file, agreed in note.items()})
            elif time.time() - folder.stat().st_mtime > _UNUSED_FOLDER_SECONDS:
                remove_tree(folder)


def _close_copy(folder: Path, agreed: dict[Path, bytes]) -> None:
    for file, content in agreed.items():
        _carry_out(folder / SHOWN / file.name, content, file)
    remove_tree(folder)


def _carry_out(copy: Path, agreed: bytes, own_file: Path) -> None:
    """Raises OSError only if there may be a renewal, and it cannot be saved."""
    content = agreed
    with suppress(OSError), _opened(copy, os.O_RDONLY) as descriptor:
        content = os.read(descriptor, _LONGEST_LOGIN_BYTES)
    if content == agreed or not own_file.exists():
        return
    with _opened(own_file.resolve(), os.O_RDWR) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)  # Another keeper may bring another provider's tokens.
        own = parse(os.read(descriptor, _LONGEST_LOGIN_BYTES)) or {}
        if take_renewals(own, parse(agreed) or {}, parse(content) or {}):
            _overwrite(descriptor, json.dumps(own, indent=2).encode())
            os.fsync(descriptor)


@contextmanager
def _opened(file: Path, flags: int) -> Iterator[int]:
    """A sandbox may have put a link or a pipe in the file's place."""
    descriptor = os.open(file, flags | os.O_NOFOLLOW | os.O_NONBLOCK, PRIVATE_FILE)
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise OSError(f"{file} is not a regular file")
        yield descriptor
    finally:
        os.close(descriptor)


def _overwrite(descriptor: int, content: bytes) -> None:
    """In place, as the file may be a mount point. Padded with spaces, it is whole JSON before it is cut too."""
    os.pwrite(descriptor, content.ljust(min(os.fstat(descriptor).st_size, _LONGEST_LOGIN_BYTES)), 0)
    os.ftruncate(descriptor, len(content))


class _MirroredLock:
    """A CLI's lock is a folder, whose time its holder keeps fresh. One that is taken on either side shows on both."""

    def __init__(self, outside: Path, inside: Path) -> None:
        self._outside, self._inside = outside, inside
        self._mirror: Path | None = None
        """The one of the two that stands for the other."""
        self._mirror_time: int | None = None

    @property
    def is_taken(self) -> bool:
        return self._mirror is not None

    def is_taken_inside(self) -> bool:
        return self._holders_time(self._inside) is not None

    @contextmanager
    def mirroring(self) -> Iterator[None]:
        """The files are exchanged within this, so that whoever gets the lock next finds what its last holder saved."""
        outside, inside = self._holders_time(self._outside), self._holders_time(self._inside)
        if outside is not None:
            self._show(self._inside, outside)
        elif inside is not None:
            self._show(self._outside, inside)
        yield
        if outside is None and inside is None:
            self.release()

    def release(self) -> None:
        if self._mirror and _time_of(self._mirror) == self._mirror_time:
            with suppress(OSError):
                self._mirror.rmdir()
        self._mirror = None

    def _holders_time(self, lock: Path) -> int | None:
        """None unless a live CLI, or another keeper, holds it."""
        changed = _time_of(lock)
        if changed is None or (lock == self._mirror and changed == self._mirror_time):
            return None
        return changed if time.time() - changed / 1e9 < _STALE_LOCK_SECONDS else None

    def _show(self, lock: Path, changed: int) -> None:
        with suppress(OSError):
            if lock != self._mirror or _time_of(lock) != self._mirror_time:
                self.release()
                if lock == self._inside and _time_of(lock) is not None:
                    lock.rmdir()  # Both took it at once. claude checks that it still has it before it spends a token.
                lock.mkdir()
            os.utime(lock, ns=(changed, changed), follow_symlinks=False)
            self._mirror, self._mirror_time = lock, _time_of(lock)


def _time_of(lock: Path) -> int | None:
    with suppress(OSError):
        return lock.lstat().st_mtime_ns
    return None
