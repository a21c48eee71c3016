"""Calls to the git program. Each has a timeout, and a failure says which step failed and why."""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import field, replace
from pathlib import Path
from typing import Literal, Self

from sandrun.durations import format_duration
from sandrun.errors import GitError
from sandrun.git.layout import layout_of
from sandrun.light_dataclasses import light_dataclass
from sandrun.process.capture import CapturedOutput, capture
from sandrun.process.spawn import Command, ProcessError, Spawner, inherited

GIT_SECONDS = 600.0
OLDEST_GIT = (2, 38)
"""The first with `merge-tree --write-tree`."""
SUBMODULE_MODE = "160000"
REJECTED_BY_A_HOOK = 1
"""The exit code of `git commit` then. For a failure of its own it is 128."""

Access = Literal["bookkeeping", "read", "commit", "update"]
"""What a call does with a tree: never looks at its files, reads them, commits them, or brings them up to a commit."""

# git sets these for its hooks. Inherited, they would turn every call to the tree that sandrun was started from.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")
_SETTINGS = (
    # Nothing may go on in the background, where it would hold locks or be ended halfway.
    "core.fsmonitor=false",
    "gc.auto=0",
    "maintenance.auto=false",
    "submodule.recurse=false",
    # All branches share a reftable's one lock, for which git would wait only 100 ms.
    "reftable.lockTimeout=5000",
)
_PARALLEL_CHECKOUT = ("checkout.workers=4", "checkout.thresholdForParallelism=2000")
"""For filling a large worktree, which takes a quarter less time on two cores."""
_NEARLY_FULL_BYTES = 256 * 1024
_FULL_DISK_HINT = "the disk is full; make room, then resume"


def without_repository(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name not in _REPOSITORY_VARIABLES}


def nul_separated(paths: Iterable[str]) -> bytes:
    """What `-z --stdin` takes."""
    return os.fsencode("\0".join([*paths, ""]))


@contextmanager
def file_errors() -> Iterator[None]:
    """Around a git step that also reads or writes files itself."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or str(error)
        hint = _FULL_DISK_HINT if _says_full(reason) else None
        raise GitError(f"{error.filename or 'a file of the worktree'} cannot be used: {reason}", hint=hint) from None


def _says_full(reason: str) -> bool:
    return any(words in reason for words in ("No space left on device", "Out of diskspace", "quota exceeded"))


def _is_disk_full(tree: Path, reason: str) -> bool:
    """git often says no more than "unable to write"."""
    with suppress(OSError):
        disks = (shutil.disk_usage(folder) for folder in (tree, layout_of(tree).common))
        return _says_full(reason) or any(disk.free < _NEARLY_FULL_BYTES < disk.total for disk in disks)
    return _says_full(reason)


@light_dataclass
class Difference:
    """One path between two commits. Each content is `MODE:OBJECT`, or None for no file."""

    path: str
    old: str | None
    new: str | None

    @property
    def is_submodule(self) -> bool:
        return (self.new or "").startswith(SUBMODULE_MODE)


def content_name(mode: str, object_id: str) -> str | None:
    return None if mode == "000000" else f"{mode}:{object_id}"


def object_in(content: str | None) -> str | None:
    return content and content.partition(":")[2]


@light_dataclass
class PrivateStore:
    """A folder of objects that git writes to in place of the repository's own, which it still reads."""

    objects: Path
    borrowed: Path | None

    @property
    def variables(self) -> dict[str, str]:
        if self.borrowed is None:
            return {"GIT_OBJECT_DIRECTORY": str(self.objects)}
        # In quotes, a colon in the path does not end it.
        quoted = str(self.borrowed).replace("\\", "\\\\").replace('"', '\\"')
        return {"GIT_OBJECT_DIRECTORY": str(self.objects), "GIT_ALTERNATE_OBJECT_DIRECTORIES": f'"{quoted}"'}


@light_dataclass
class Git:
    """Runs git with sandrun's own settings, and answers the questions that many steps ask."""

    spawner: Spawner
    seconds: float = GIT_SECONDS
    env: Mapping[str, str] = field(default_factory=dict)
    """The workflow's variables, for the user's hooks."""
    notes: Path | None = None
    """A folder in the run's record, for what the next attempt must know of these calls."""
    index: Path | None = None
    """In place of the tree's own."""
    store: PrivateStore | None = None
    settings: tuple[str, ...] = ()
    """Beside sandrun's usual ones."""

    @property
    def private_variables(self) -> dict[str, str]:
        """They point git at `index` and `store`."""
        variables = self.store.variables if self.store else {}
        if self.index:
            variables["GIT_INDEX_FILE"] = str(self.index)
        return variables

    def with_variables(self, variables: Mapping[str, str]) -> Self:
        return replace(self, env={**self.env, **variables})

    async def run(
        self,
        folder: str | Path,
        *arguments: str,
        access: Access = "bookkeeping",
        stdin: bytes = b"",
        may_exit: tuple[int, ...] = (0,),
        must_finish: bool = False,
        alias: tuple[str, str] | None = None,
    ) -> CapturedOutput:
        """Only `git commit` and `git hook` run hooks. A call that `must_finish` goes on even if the runner is killed.

        With an `alias`, which is a step's name and its script, the arguments are that script's.
        """
        step = f"git {alias[0] if alias else arguments[0]}"
        settings = [*_SETTINGS, *self.settings]
        if step not in ("git commit", "git hook"):
            settings.append(f"core.hooksPath={os.devnull}")
        if step == "git read-tree":
            settings += _PARALLEL_CHECKOUT
        if alias:
            settings, arguments = [*settings, f"alias.sandrun={alias[1]}"], ("sandrun", *arguments)
        argv = ["git", "--no-optional-locks", *(word for each in settings for word in ("-c", each)), *arguments]
        env = without_repository({**inherited(), **self.env}) | self.private_variables
        command = Command(argv, Path(folder), env, stdin, self.seconds * must_finish)
        try:
            answer = await capture(self.spawner, await self._confined(command, access), self.seconds)
        except ProcessError as error:
            raise GitError(f"{step} {error}") from None
        if not isinstance(ending := answer.code, int):
            message = f"{step} did not finish within its timeout of {format_duration(self.seconds)} in {folder}"
            raise GitError(message, detail=answer.reason or None, retryable=True)
        if ending not in may_exit:
            hint = _FULL_DISK_HINT if _is_disk_full(Path(folder), answer.reason) else None
            hint = hint or await self._confinement_hint(command, access, answer.reason)
            how = f"was ended by signal {-ending}" if ending < 0 else "failed"
            raise GitError(f"{step} {how} in {folder}", detail=answer.reason or None, exit_code=ending, hint=hint)
        return answer

    async def _confined(self, command: Command, access: Access) -> Command:
        """`ConfinedGit` puts the call into a sandbox here."""
        return command

    async def _confinement_hint(self, command: Command, access: Access, said: str) -> str | None:
        """What a sandbox kept from a call that has failed, or from its hooks and filters."""
        return None

    async def commit_named(self, folder: str, revision: str) -> str | None:
        arguments = ("rev-parse", "--quiet", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        return (await self.run(folder, *arguments, may_exit=(0, 1))).text or None

    async def tip_of(self, folder: str, branch: str) -> str | None:
        return await self.commit_named(folder, f"refs/heads/{branch}")

    async def branch_of(self, folder: str) -> str | None:
        """None for a detached HEAD."""
        answer = await self.run(folder, "symbolic-ref", "--quiet", "HEAD", may_exit=(0, 1))
        return answer.text.removeprefix("refs/heads/") or None

    async def contains(self, folder: str, commit: str, ancestor: str) -> bool:
        if commit == ancestor:
            return True
        return (await self.run(folder, "merge-base", "--is-ancestor", ancestor, commit, may_exit=(0, 1))).code == 0

    async def differences(self, folder: str, old: str, new: str, access: Access = "bookkeeping") -> list[Difference]:
        arguments = ("diff-tree", "-r", "-z", "--no-renames", "--ignore-submodules=none", old, new)
        fields = (await self.run(folder, *arguments, access=access)).fields
        entries = (entry[1:].split(" ") for entry in fields[::2])
        return [
            Difference(path, content_name(old_mode, was), content_name(new_mode, now))
            for (old_mode, new_mode, was, now, _), path in zip(entries, fields[1::2], strict=True)
        ]

    async def files_in(self, folder: str, revision: str, access: Access = "bookkeeping") -> dict[str, str]:
        """Each path's content, as `MODE:OBJECT`."""
        files = {}
        for entry in (await self.run(folder, "ls-tree", "-r", "-z", revision, access=access)).fields:
            about, _, path = entry.partition("\t")
            mode, _, object_id = about.split(" ")
            files[path] = f"{mode}:{object_id}"
        return files

    async def branch_tips(self, folder: str) -> dict[str, str]:
        listing = await self.run(folder, "for-each-ref", "--format=%(refname:strip=2) %(objectname)", "refs/heads")
        return dict(line.partition(" ")[::2] for line in listing.text.split("\n") if line)

    async def empty_tree(self, folder: str) -> str:
        return (await self.run(folder, "hash-object", "-t", "tree", "--stdin")).text

    async def config(self, folder: str | Path, *arguments: str) -> CapturedOutput:
        """A key that is not set gives no output, and is no error."""
        return await self.run(folder, "config", *arguments, may_exit=(0, 1))

    async def fetch_locally(self, folder: str | Path, source: str, *refspecs: str) -> None:
        quietly = ("--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules", "--no-prune")
        await self.run(folder, "fetch", *quietly, source, *refspecs, must_finish=True)

    async def version(self) -> tuple[int, ...]:
        spelled = (await self.run("/", "version")).text.split()[2]
        return tuple(int(part) for part in spelled.split(".")[:2])
