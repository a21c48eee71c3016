"""Calls to the git program. Each has a timeout, and a failure says which step failed and why."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from sandrun.durations import format_duration
from sandrun.errors import GitError
from sandrun.frozen import frozen
from sandrun.process.clocks import Clocks
from sandrun.process.spawn import Command, ProcessError, Spawner, Watcher, inherited

GIT_SECONDS = 600.0

Access = Literal["bookkeeping", "read", "commit", "update"]
"""What a call does with a tree: never looks at its files, reads them, commits them, or brings them up to a commit."""

# git sets these for its hooks. Inherited, they would turn every call to the tree that sandrun was started from.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")
# Nothing may go on in the background, where it would hold locks or be ended halfway.
_SETTINGS = ("core.fsmonitor=false", "gc.auto=0", "maintenance.auto=false", "submodule.recurse=false")
_REASON_CHARACTERS = 4000


def repository_of(folder: Path) -> str | None:
    path = str(folder)
    while not os.path.exists(f"{path}/.git"):
        if path == (path := os.path.dirname(path)):
            return None
    return path


def without_repository(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name not in _REPOSITORY_VARIABLES}


class Answer(Watcher):
    def __init__(self) -> None:
        self._out, self._errors = bytearray(), bytearray()
        self.code = 0

    def stdout(self, chunk: bytes) -> None:
        self._out += chunk

    def stderr(self, chunk: bytes) -> None:
        self._errors += chunk

    @property
    def text(self) -> str:
        return os.fsdecode(bytes(self._out)).rstrip("\n")

    @property
    def fields(self) -> list[str]:
        """What `-z` gives."""
        return os.fsdecode(bytes(self._out)).split("\0")[:-1]

    @property
    def reason(self) -> str:
        lines = (self._errors or self._out).decode(errors="replace").strip().splitlines()
        # Whole lines, so that no secret is cut in two.
        length, kept = 0, []
        while lines and length < _REASON_CHARACTERS:
            kept.append(lines.pop())
            length += len(kept[-1]) + 1
        return "\n".join([*(["..."] if lines else []), *reversed(kept)])


@frozen
class Git:
    spawner: Spawner
    seconds: float = GIT_SECONDS
    env: Mapping[str, str] = field(default_factory=dict)
    """The workflow's variables, for the user's hooks."""

    async def run(
        self,
        folder: str | Path,
        *arguments: str,
        access: Access = "bookkeeping",
        stdin: bytes = b"",
        may_exit: tuple[int, ...] = (0,),
        must_finish: bool = False,
    ) -> Answer:
        """Only `git commit` runs hooks. A call that `must_finish` goes on even if the runner is killed."""
        settings = _SETTINGS if arguments[0] == "commit" else (*_SETTINGS, f"core.hooksPath={os.devnull}")
        argv = ["git", "--no-optional-locks", *(word for each in settings for word in ("-c", each)), *arguments]
        env = without_repository({**inherited(), **self.env})
        command = await self._confined(Command(argv, Path(folder), env, stdin, self.seconds * must_finish), access)
        answer, step = Answer(), f"git {arguments[0]}"
        try:
            ending = await self.spawner.run(command, answer, Clocks(self.seconds))
        except ProcessError as error:
            raise GitError(f"{step} {error}") from None
        if not isinstance(ending, int):
            message = f"{step} did not finish within its timeout of {format_duration(self.seconds)} in {folder}"
            raise GitError(message, detail=answer.reason or None, retryable=True)
        if ending not in may_exit:
            raise GitError(f"{step} failed in {folder}", detail=answer.reason or None, exit_code=ending)
        answer.code = ending
        return answer

    async def _confined(self, command: Command, access: Access) -> Command:
        return command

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

    async def version(self) -> tuple[int, ...]:
        spelled = (await self.run("/", "version")).text.split()[2]
        return tuple(int(part) for part in spelled.split(".")[:2])


@dataclass(frozen=True)
class Layout:
    """Where a tree's git data lies."""

    own: Path
    """Its HEAD and index."""
    common: Path
    """The objects, branches and config that all trees of the repository share."""


def layout_of(tree: Path) -> Layout:
    """Raises OSError if the tree's `.git` leads nowhere."""
    own = tree / ".git"
    if not own.is_dir():
        own = tree / os.fsdecode(own.read_bytes()).removeprefix("gitdir:").strip()
    own = own.resolve(strict=True)
    pointer = own / "commondir"
    return Layout(own, (own / os.fsdecode(pointer.read_bytes()).strip()).resolve() if pointer.exists() else own)
