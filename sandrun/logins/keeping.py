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
from sandrun.process.protocol import Companion

SHOWN = "cli"
"""The part of a copy's folder that its sandbox sees."""
RENEWAL_SECONDS = 20.0
"""How long a CLI may take to start and renew. One that has not done so by then is not using that login."""
POLL_SECONDS = 0.5
POLL_SECONDS_IF_DUE = 0.02

_AGREED_FILE = "agreed.json"
_LONGEST_LOGIN_BYTES = 1024 * 1024
_STALE_LOCK_SECONDS = 60
_UNUSED_FOLDER_SECONDS = 3600


class DueLogin(Companion):
    """Tells the keeper when a CLI may be renewing its login.

    A CLI renews a login that is due at its next request. If it were ended just then, it would lose the new tokens.
    """

    def __init__(self, file: str, entries: list[str], renews_at_start: bool) -> None:
        self._file = Path(file)
        self._entries = entries
        self._renews_at_start = renews_at_start
        self._started = time.time()

    def is_at_risk(self) -> bool:
        """Tells whether the CLI may be renewing a due token, so that ending it now could lose the new one.

        A token that had expired before the call, and that the call has not renewed soon, is not in use.
        """
        is_starting = self._renews_at_start and time.time() < self._started + RENEWAL_SECONDS
        expiries = due_tokens(read_login(self._file), self._entries).values()
        return any(is_starting or expiry > self._started for expiry in expiries)


class LoginCopy(Companion):
    """Keeps a sandbox's copy of the login files in step with the user's own."""

    def __init__(self, folder: str, files: list[str], entries: list[str], lock: str | None) -> None:
        self._folder = Path(folder)
        self._files = list(map(Path, files))
        self._entries = entries
        self._lock = None
        if lock:
            self._lock = _MirroredLock(Path(lock), self._folder / SHOWN / Path(lock).name)
        self._agreed: dict[Path, bytes] = {}
        """For each of the user's files, what it held when it was last copied."""
        self._descriptors = ExitStack()

    def start(self) -> None:
        for folder in (self._folder, self._folder / SHOWN):
            folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
        in_use = self._descriptors.enter_context(_opened(self._folder / "lock", os.O_RDWR | os.O_CREAT))
        fcntl.flock(in_use, fcntl.LOCK_EX)
        for file in self._files:
            self._copy_in(file, file.read_bytes())
        for folder in (self._folder / SHOWN, self._files[0].parent):
            self._wake_at_changes_in(folder)
        self.step()

    def step(self) -> float:
        """Exchanges the login files once, and returns the most seconds to wait before the next step."""
        with suppress(OSError):  # The next step tries again.
            if self._lock:
                with self._lock.mirroring():
                    self._exchange()
            else:
                self._exchange()
        logins = [parse(content) or {} for content in self._agreed.values()]
        is_due = any(due_tokens(login, self._entries) for login in logins)
        if is_due or (self._lock and self._lock.has_mirror):
            return POLL_SECONDS_IF_DUE
        return POLL_SECONDS

    def is_at_risk(self) -> bool:
        """Tells whether the sandbox's CLI holds its lock, so that ending it now could lose a renewal."""
        return bool(self._lock and self._lock.is_taken_inside())

    def stop(self) -> None:
        with suppress(OSError):  # The folder then stays, for `recover_copies`.
            _close_copy(self._folder, self._agreed)
        if self._lock:
            self._lock.release()
        self._descriptors.close()

    def _wake_at_changes_in(self, folder: Path) -> None:
        """Asks Linux for a SIGIO, which starts the next step. So a lock is mirrored before a rival can take it."""
        if sys.platform == "linux":
            with suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                self._descriptors.callback(os.close, descriptor)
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
        all_agreed = {str(each): os.fsdecode(agreed) for each, agreed in self._agreed.items()}
        with _opened(self._folder / _AGREED_FILE, os.O_RDWR | os.O_CREAT) as descriptor:
            _overwrite(descriptor, json.dumps(all_agreed).encode())


def recover_copies(store: Path) -> None:
    """Saves the renewals in the copies whose keepers were killed, and removes those copies."""
    for folder in store.glob("[!.]*"):
        with suppress(OSError, ValueError):
            if (folder / _AGREED_FILE).exists():
                _close_if_abandoned(folder)
            elif time.time() - folder.stat().st_mtime > _UNUSED_FOLDER_SECONDS:
                remove_tree(folder)


def _close_if_abandoned(folder: Path) -> None:
    with _opened(folder / "lock", os.O_RDWR) as lock:
        if try_lock(lock):
            all_agreed = json.loads((folder / _AGREED_FILE).read_bytes())
            _close_copy(folder, {Path(file): os.fsencode(agreed) for file, agreed in all_agreed.items()})


def _close_copy(folder: Path, agreed: dict[Path, bytes]) -> None:
    for file, content in agreed.items():
        _carry_out(folder / SHOWN / file.name, content, file)
    remove_tree(folder)


def _carry_out(copy: Path, agreed: bytes, own_file: Path) -> None:
    """Saves the renewals in `copy` to the user's file. Raises OSError only if there may be one, and it is not saved."""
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
    """Opens only a regular file, as a sandbox may have put a link or a pipe in its place."""
    descriptor = os.open(file, flags | os.O_NOFOLLOW | os.O_NONBLOCK, PRIVATE_FILE)
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise OSError(f"{file} is not a regular file")
        yield descriptor
    finally:
        os.close(descriptor)


def _overwrite(descriptor: int, content: bytes) -> None:
    """Writes in place, as the file may be a mount point. Padded with spaces, it is valid JSON even before it is cut."""
    old_size = min(os.fstat(descriptor).st_size, _LONGEST_LOGIN_BYTES)
    os.pwrite(descriptor, content.ljust(old_size), 0)
    os.ftruncate(descriptor, len(content))


class _MirroredLock:
    """A CLI's lock is a folder, whose time its holder keeps fresh. One that is taken on either side shows on both."""

    def __init__(self, outside: Path, inside: Path) -> None:
        self._outside = outside
        self._inside = inside
        self._mirror: Path | None = None
        """The lock, of the two, that this keeper has made because the other is taken."""
        self._mirror_time: int | None = None

    @property
    def has_mirror(self) -> bool:
        return self._mirror is not None

    def is_taken_inside(self) -> bool:
        return self._refreshed_at(self._inside) is not None

    @contextmanager
    def mirroring(self) -> Iterator[None]:
        """The files are exchanged within this, so that whoever gets the lock next finds what its last holder saved."""
        outside = self._refreshed_at(self._outside)
        inside = self._refreshed_at(self._inside)
        if outside is not None:
            self._mirror_at(self._inside, outside)
        elif inside is not None:
            self._mirror_at(self._outside, inside)
        yield
        if outside is None and inside is None:
            self.release()

    def release(self) -> None:
        if self._mirror and _change_time(self._mirror) == self._mirror_time:
            with suppress(OSError):
                self._mirror.rmdir()
        self._mirror = None

    def _refreshed_at(self, lock: Path) -> int | None:
        """Returns when the lock's holder last refreshed it, or None if no live CLI or other keeper holds it."""
        changed = _change_time(lock)
        if changed is None or (lock == self._mirror and changed == self._mirror_time):
            return None
        if time.time() - changed / 1e9 >= _STALE_LOCK_SECONDS:
            return None
        return changed

    def _mirror_at(self, lock: Path, refreshed_at: int) -> None:
        """Takes or refreshes this lock for the holder of the other one, and gives it that holder's time."""
        with suppress(OSError):
            if lock != self._mirror or _change_time(lock) != self._mirror_time:
                self.release()
                if lock == self._inside and _change_time(lock) is not None:
                    lock.rmdir()  # Both took it at once. claude checks that it still has it before it spends a token.
                lock.mkdir()
            os.utime(lock, ns=(refreshed_at, refreshed_at), follow_symlinks=False)
            self._mirror = lock
            self._mirror_time = _change_time(lock)


def _change_time(lock: Path) -> int | None:
    with suppress(OSError):
        return lock.lstat().st_mtime_ns
    return None
