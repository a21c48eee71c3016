"""Runs the git program and parses its answers. Each call has a timeout, and a failure says which step failed and why.

A file's "content" is named as git names it in a tree object, by the text `MODE:OBJECT`. None means that there is no
such file.
"""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple, Self

from sandrun.durations import format_duration
from sandrun.errors import GitError
from sandrun.git.layout import layout_of
from sandrun.process.spawn import CapturedOutput, Command, ProcessError, Spawner, capture, inherited
from sandrun.text import from_bytes

GIT_SECONDS = 600.0
OLDEST_GIT = (2, 38)
"""This is the first version with `merge-tree --write-tree`."""
SUBMODULE_MODE = "160000"
REJECTED_BY_A_HOOK = 1
"""`git commit` exits with this code when a hook rejects the commit, and with 128 for a failure of its own."""
NOT_SPARSE = "core.sparseCheckout=false"
"""With this setting, git treats the files outside a sparse checkout like any others."""
PLAIN_DIFF = ("--no-color", "--no-ext-diff", "--no-textconv", "--no-renames")
"""These options keep the user's settings from changing the form of a diff."""

Access = Literal["bookkeeping", "read", "commit", "update"]
"""What a call does with a tree's files: it never opens them, reads them, commits them, or updates them to a commit."""

# git sets these for its hooks. If they were inherited, every call would act on the tree that sandrun was started from.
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
# With these, filling a large worktree takes a quarter less time on two cores.
_PARALLEL_CHECKOUT = ("checkout.workers=4", "checkout.thresholdForParallelism=2000")
_NEARLY_FULL_BYTES = 256 * 1024
_FULL_DISK_HINT = "the disk is full; make room, then resume"


def content_name(mode: str, object_id: str) -> str | None:
    """Returns a file's content as `MODE:OBJECT`, or None if the mode is git's for "no such file"."""
    if mode == "000000":
        return None
    return f"{mode}:{object_id}"


def object_in(content: str | None) -> str | None:
    """Returns the object id in a content."""
    if content is None:
        return None
    return content.partition(":")[2]


def index_entry(path: str, content: str) -> str:
    """Returns a file in the form that `git update-index --index-info` takes."""
    return f"{content.replace(':', ' ')}\t{path}"


def nul_separated(paths: Iterable[str]) -> bytes:
    """Returns the paths in the form that git takes with `-z --stdin`."""
    return os.fsencode("\0".join([*paths, ""]))


def without_repository(env: Mapping[str, str]) -> dict[str, str]:
    """Removes the variables that would point git at another repository than the current folder's."""
    return {name: value for name, value in env.items() if name not in _REPOSITORY_VARIABLES}


def double_quoted(path: Path) -> str:
    """Quotes a path as git expects it in a config file, or in a list of object folders."""
    escaped = str(path).replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escaped}"'


@dataclass(eq=False, repr=False)
class Difference:
    """One path that differs between two commits, with its content in each."""

    path: str
    old: str | None
    new: str | None

    @property
    def is_submodule(self) -> bool:
        return (self.new or "").startswith(SUBMODULE_MODE)


class TreeEntry(NamedTuple):
    """One line of `git ls-tree`."""

    path: str
    mode: str
    object_id: str
    size: int
    """The size is 0 for a submodule, and for all entries of a listing without `-l`."""

    @property
    def content(self) -> str:
        return f"{self.mode}:{self.object_id}"


def tree_entries(listing: CapturedOutput) -> Iterator[TreeEntry]:
    """Parses the output of `git ls-tree -z`."""
    for line in listing.fields:
        columns, _, path = line.partition("\t")
        mode, _, object_id, *rest = columns.split()
        size = 0
        if rest and rest[0].isdecimal():
            size = int(rest[0])
        yield TreeEntry(path, mode, object_id, size)


@dataclass(eq=False, repr=False)
class PrivateStore:
    """A folder of objects that git writes to in place of the repository's own, which it may still read."""

    objects: Path
    borrowed: tuple[Path, ...] = ()
    """git also reads the objects in these folders."""

    @property
    def variables(self) -> dict[str, str]:
        variables = {"GIT_OBJECT_DIRECTORY": str(self.objects)}
        if self.borrowed:
            # In quotes, a colon in a path does not end it.
            variables["GIT_ALTERNATE_OBJECT_DIRECTORIES"] = ":".join(map(double_quoted, self.borrowed))
        return variables


@dataclass(eq=False, repr=False)
class Git:
    """Runs git with sandrun's own settings, and answers the questions that many steps ask."""

    is_confined: ClassVar[bool] = False
    """Whether the calls that open a tree's files run in a sandbox."""

    spawner: Spawner
    seconds: float = GIT_SECONDS
    env: Mapping[str, str] = field(default_factory=dict)
    """The user's hooks get these variables of the workflow."""
    notes: Path | None = None
    """This folder in the run's record holds what the next attempt must know: unfinished steps and fork points."""
    index: Path | None = None
    """git uses this index in place of the tree's own."""
    store: PrivateStore | None = None
    settings: tuple[str, ...] = ()
    """These apply on top of sandrun's usual settings."""

    @property
    def private_variables(self) -> dict[str, str]:
        """Returns the variables that point git at `index` and `store`."""
        variables = {}
        if self.store:
            variables.update(self.store.variables)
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
        """Runs one git command in `folder`. Raises GitError unless its exit code is in `may_exit`.

        A call that `must_finish` goes on even if the runner is killed. An `alias` is a name for messages and a shell
        script, which git then runs with the arguments.
        """
        step = f"git {alias[0] if alias else arguments[0]}"
        argv = ["git", "--no-optional-locks"]
        for setting in self._settings_for(step):
            argv += ["-c", setting]
        if alias:
            argv += ["-c", f"alias.sandrun={alias[1]}", "sandrun"]
        argv += arguments
        env = without_repository({**inherited(), **self.env}) | self.private_variables
        if step == "git diff-tree":
            env["GIT_INDEX_FILE"] = ""  # It needs no index, yet reading a large one would take nine tenths of its time.
        seconds_to_finish = self.seconds if must_finish else 0.0
        command = Command(argv, Path(folder), env, stdin, seconds_to_finish)
        try:
            answer = await capture(self.spawner, await self._confined(command, access), self.seconds)
        except ProcessError as error:
            raise GitError(f"{step} {error}") from None

        code = answer.code
        if not isinstance(code, int):
            message = f"{step} did not finish within its timeout of {format_duration(self.seconds)} in {folder}"
            raise GitError(message, detail=answer.reason or None, retryable=True)
        if code in may_exit:
            return answer
        hint: str | None = _FULL_DISK_HINT
        if not _is_disk_full(Path(folder), answer.reason):
            hint = await self._confinement_hint(command, access, answer.reason)
        how = f"was ended by signal {-code}" if code < 0 else "failed"
        raise GitError(f"{step} {how} in {folder}", detail=answer.reason or None, exit_code=code, hint=hint)

    def _settings_for(self, step: str) -> list[str]:
        settings = [*_SETTINGS, *self.settings]
        runs_hooks = step in ("git commit", "git hook")
        if not runs_hooks:
            settings.append(f"core.hooksPath={os.devnull}")
        if step == "git read-tree":
            settings += _PARALLEL_CHECKOUT
        return settings

    async def _confined(self, command: Command, access: Access) -> Command:
        """`ConfinedGit` overrides this to put the call into a sandbox."""
        return command

    async def _confinement_hint(self, command: Command, access: Access, said: str) -> str | None:
        """`ConfinedGit` overrides this to say what its sandbox kept from a failed call, or its hooks and filters."""
        return None

    async def commit_named(self, folder: str, revision: str) -> str | None:
        """Returns the id of the commit that `revision` names, or None if there is no such commit."""
        arguments = ("rev-parse", "--quiet", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        answer = await self.run(folder, *arguments, may_exit=(0, 1))
        return answer.text or None

    async def tip_of(self, folder: str, branch: str) -> str | None:
        return await self.commit_named(folder, f"refs/heads/{branch}")

    async def branch_of(self, folder: str) -> str | None:
        """Returns the branch that is checked out, or None for a detached HEAD."""
        answer = await self.run(folder, "symbolic-ref", "--quiet", "HEAD", may_exit=(0, 1))
        return answer.text.removeprefix("refs/heads/") or None

    async def branch_tips(self, folder: str) -> dict[str, str]:
        """Returns the commit of each local branch, by the branch's name."""
        refs = await self._refs(folder, "refs/heads")
        return {ref.removeprefix("refs/heads/"): commit for ref, commit in refs.items()}

    async def remote_tips(self, folder: str, branch: str) -> dict[str, str]:
        """Returns the commit of `branch` at each remote, by the full name of the remote-tracking ref."""
        return await self._refs(folder, f"refs/remotes/*/{branch}")

    async def _refs(self, folder: str, pattern: str) -> dict[str, str]:
        listing = await self.run(folder, "for-each-ref", "--format=%(refname) %(objectname)", pattern)
        refs = {}
        for line in listing.text.split("\n"):
            if line:
                ref, _, commit = line.partition(" ")
                refs[ref] = commit
        return refs

    async def contains(self, folder: str, commit: str, ancestor: str) -> bool:
        """Returns whether `ancestor` is `commit` itself or in its history."""
        if commit == ancestor:
            return True
        answer = await self.run(folder, "merge-base", "--is-ancestor", ancestor, commit, may_exit=(0, 1))
        return answer.code == 0

    async def merge_base(self, folder: str, one: str, other: str) -> str:
        """Returns the last commit that the two share, or an empty text if they share none."""
        answer = await self.run(folder, "merge-base", one, other, may_exit=(0, 1))
        return answer.text

    async def differences(self, folder: str, old: str, new: str, access: Access = "bookkeeping") -> list[Difference]:
        arguments = ("diff-tree", "-r", "-z", "--no-renames", "--ignore-submodules=none", old, new)
        fields = (await self.run(folder, *arguments, access=access)).fields
        differences = []
        for columns, path in zip(fields[::2], fields[1::2], strict=True):
            old_mode, new_mode, old_id, new_id, _ = columns.removeprefix(":").split(" ")
            differences.append(Difference(path, content_name(old_mode, old_id), content_name(new_mode, new_id)))
        return differences

    async def files_in(self, folder: str, revision: str, access: Access = "bookkeeping") -> dict[str, str]:
        """Returns the content of each file in a commit, by path."""
        listing = await self.run(folder, "ls-tree", "-r", "-z", revision, access=access)
        return {entry.path: entry.content for entry in tree_entries(listing)}

    async def empty_tree(self, folder: str) -> str:
        answer = await self.run(folder, "hash-object", "-t", "tree", "--stdin")
        return answer.text

    async def config(self, folder: str | Path, *arguments: str) -> CapturedOutput:
        """Runs `git config`. A key that is not set gives no output, and is no error."""
        return await self.run(folder, "config", *arguments, may_exit=(0, 1))

    async def fetch_locally(self, folder: str | Path, source: str, *refspecs: str) -> None:
        """Fetches just these refs from a repository on this machine."""
        options = ("--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules", "--no-prune")
        await self.run(folder, "fetch", *options, source, *refspecs, must_finish=True)

    async def version(self) -> tuple[int, ...]:
        """Returns git's major and minor version."""
        answer = await self.run("/", "version")
        number = answer.text.split()[2]
        return tuple(int(part) for part in number.split(".")[:2])


async def text_of(git: Git, tree: str, content: str) -> str | None:
    """Returns the text of a content, or None if git has no blob for it."""
    try:
        answer = await git.run(tree, "cat-file", "blob", str(object_in(content)), access="read")
    except GitError:
        return None
    return from_bytes(answer.data)


class Hunk(NamedTuple):
    """Some lines of a file that took the place of others."""

    start: int
    """This many lines of the old text come before the hunk."""
    removed: list[str]
    added: list[str]


async def hunks_between(git: Git, tree: str, old: str, new: str) -> list[Hunk] | None:
    """Compares two contents of one file. Returns None if they cannot be compared line by line."""
    blobs = (str(object_in(old)), str(object_in(new)))
    try:
        answer = await git.run(tree, "diff", *PLAIN_DIFF, "--unified=0", *blobs, access="read")
    except GitError:  # One of them is a stand-in, or the repository has dropped it.
        return None
    hunks: list[Hunk] = []
    for line in from_bytes(answer.data).split("\n"):
        header = re.match(r"@@ -(\d+)(?:,(\d+))? ", line)
        if header:
            # git gives the first removed line's number; for a mere insertion, that of the line before it.
            start = int(header[1])
            if header[2] != "0":
                start -= 1
            hunks.append(Hunk(start, [], []))
        elif hunks and line.startswith("-"):
            hunks[-1].removed.append(line[1:])
        elif hunks and line.startswith("+"):
            hunks[-1].added.append(line[1:])
    return hunks or None


@contextmanager
def file_errors() -> Iterator[None]:
    """Turns an OSError into a GitError, for a git step that also reads or writes files itself."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or str(error)
        hint = _FULL_DISK_HINT if _says_disk_is_full(reason) else None
        raise GitError(f"{error.filename or 'a file of the worktree'} cannot be used: {reason}", hint=hint) from None


def _says_disk_is_full(reason: str) -> bool:
    return any(words in reason for words in ("No space left on device", "Out of diskspace", "quota exceeded"))


def _is_disk_full(tree: Path, reason: str) -> bool:
    """Returns whether git failed for lack of room. The disks are looked at too, as git's `reason` is often vague."""
    if _says_disk_is_full(reason):
        return True
    with suppress(OSError):
        for folder in (tree, layout_of(tree).common):
            disk = shutil.disk_usage(folder)
            if disk.free < _NEARLY_FULL_BYTES < disk.total:
                return True
    return False
