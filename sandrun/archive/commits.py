"""Moves a run's commits as a git bundle, along with their Git LFS objects.

A bundle is written and first opened in a scratch repository, so the user's own gains no refs, and no objects of an
archive that is refused. Before git opens a bundle, its size is measured here: git has no limit on that, and a few
bytes of a delta can expand to gigabytes.
"""

import hashlib
import io
import re
import shutil
import struct
import zlib
from collections.abc import Collection, Iterable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import IO, NamedTuple

from sandrun import limits
from sandrun.archive.manifest import Manifest, refuse, refuse_if
from sandrun.errors import GitError, RecordAccessError, RepositoryError
from sandrun.git.calls import Git
from sandrun.git.layout import layout_of

_HASH_BYTES = {"sha1": 20, "sha256": 32}
_DELTA_BY_OFFSET = 6
_DELTA_BY_NAME = 7
_MORE_FOLLOWS = 0x80
_NUMBER_BYTES = 10
# Deflate packs about a thousand bytes into one at best, so a piece stays small once it is inflated.
_PIECE_BYTES = 4096

_POINTER = re.compile(rb"^version https://git-lfs\.github\.com/spec/v1\n(?:ext-.*\n)*oid sha256:([0-9a-f]{64})$", re.M)
_ONLY_POINTERS = ("--filter=object:type=blob", "--filter=blob:limit=1024")


class Bundled(NamedTuple):
    anchors: list[str]
    """The commits by which an import recognises a clone of the same repository."""
    revisions: list[str]
    """The commits in the bundle, as arguments for `git rev-list`."""


async def write_bundle(git: Git, repository: str, start: str, tips: Collection[str], bundle: Path) -> Bundled:
    """Bundles `tips`, without the history that a remote had at `start`. It writes no file if nothing is left.

    What the run pushed itself stays in, as a shallow clone of one branch would lack it.
    """
    shared = await _shared_with_remotes(git, repository, start)
    left_out = [f"^{commit}" for commit in (*shared, *_shallow_commits(repository))]
    tips = await _commits_present(git, repository, tips)
    revisions = [*tips, *left_out]
    any_commit = await git.run(repository, "rev-list", "--max-count=1", "--stdin", stdin=_lines(revisions))
    if any_commit.text:
        scratch = await _scratch_repository(git, repository, bundle.parent)
        refs = {f"refs/heads/c{tip}": tip for tip in tips}  # A bundle can only be made of refs.
        commands = [f"create {ref} {tip}" for ref, tip in refs.items()]
        await git.run(scratch, "update-ref", "--stdin", stdin=_lines(commands))
        await git.run(scratch, "bundle", "create", "--quiet", str(bundle), "--stdin", stdin=_lines([*refs, *left_out]))
        fault = await _limit_passed_by(git, repository, bundle)
        if fault:
            fix = "history that a remote has is left out, so push what the run began from"
            raise RecordAccessError(f"the run cannot be exported, as {fault}; {fix}")
    roots = await git.run(repository, "rev-list", "--max-parents=0", start)
    return Bundled(anchors=[*shared, start, *roots.text.split()], revisions=revisions)


async def added_text_in(git: Git, repository: str, revisions: list[str]) -> list[tuple[str, bytes]]:
    """Returns each of these commits with its message, the names of its files and the lines that it adds."""
    plain = ("--no-ext-diff", "--no-textconv", "--no-color", "--no-show-signature")
    patches = ("--patch", "--text", "--unified=0", "--diff-merges=first-parent")
    # A NUL at the start of a line sets each message off. No line of a patch starts so, even for a binary file.
    log = await git.run(
        repository, "log", *plain, *patches, "--format=%n%x00%h%n%B%n%x00", "--stdin", stdin=_lines(revisions)
    )
    parts = log.data.split(b"\n\0")[1:]
    commits = []
    for heading, patch in zip(parts[::2], parts[1::2], strict=True):
        commit, _, message = heading.partition(b"\n")
        added = [line.removeprefix(b"+") for line in patch.split(b"\n") if line.startswith((b"+", b"diff --git "))]
        commits.append((commit.decode(errors="replace"), b"\n".join([message, *added])))
    return commits


async def open_bundle(git: Git, repository: str, manifest: Manifest, bundle: Path) -> str:
    """Checks a bundle, and returns a scratch repository that has both its commits and those of `repository`."""
    anchors = await _commits_present(git, repository, manifest.anchors)
    if manifest.anchors and not anchors:
        fix = "if this is a shallow or an old clone of the right one, fetch more, as with `git fetch --unshallow`"
        raise RepositoryError(f"the run is of another repository: {repository} lacks {manifest.anchors[0]}; {fix}")
    scratch = await _scratch_repository(git, repository, bundle.parent)
    if manifest.commits and not anchors:
        refuse("it does not say which repository it is of")
    if bundle.exists():
        refuse_if(await _limit_passed_by(git, repository, bundle))
    needed = [f"{tip}^{{commit}}" for tip in manifest.commits]
    known = [f"^{anchor}" for anchor in anchors]
    try:
        if bundle.exists():
            await git.run(scratch, "bundle", "unbundle", str(bundle))
        await git.run(scratch, "rev-list", "--objects", "--quiet", "--stdin", stdin=_lines([*needed, *known]))
    except GitError as error:
        fix = "if this clone lacks those that they build on, fetch them, as with `git fetch --unshallow`"
        refuse(f"its commits cannot be read; {fix}\n{error.info.detail or error.info.message}")
    return scratch


async def _shared_with_remotes(git: Git, repository: str, start: str) -> list[str]:
    """Returns the newest commits in the history of `start` that a remote has too."""
    unpushed = await git.run(repository, "rev-list", "--boundary", start, "--not", "--remotes")
    lines = unpushed.text.split()
    if not lines:
        return [start]
    return [line.removeprefix("-") for line in lines if line.startswith("-")]


def _shallow_commits(repository: str) -> list[str]:
    file = layout_of(repository).common / "shallow"
    if not file.exists():
        return []
    return file.read_text().split()


async def _commits_present(git: Git, repository: str, commits: Iterable[str]) -> list[str]:
    answer = await git.run(repository, "cat-file", "--batch-check", stdin=_lines(dict.fromkeys(commits)))
    rows = [line.split() for line in answer.text.splitlines()]
    return [name for name, kind, *_ in rows if kind == "commit"]


async def _scratch_repository(git: Git, repository: str, parent: Path) -> str:
    """Makes a new repository that sees all the objects of `repository`."""
    common = layout_of(repository).common
    scratch = parent / "repository"
    hashes = await _object_format(git, repository)
    await git.run(parent, "init", "--quiet", "--template=", f"--object-format={hashes}", str(scratch))
    (scratch / ".git/objects/info/alternates").write_bytes(bytes(common / "objects") + b"\n")
    if (common / "shallow").exists():
        shutil.copy(common / "shallow", scratch / ".git")
    return str(scratch)


async def _object_format(git: Git, repository: str) -> str:
    return (await git.run(repository, "rev-parse", "--show-object-format")).text


def _lines(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


# Measuring a bundle. See `gitformat-bundle` and `gitformat-pack`. Whether the objects are sound is left to git.


async def _limit_passed_by(git: Git, repository: str, bundle: Path) -> str | None:
    """Says which size limit the bundle exceeds once it is expanded, or returns None."""
    with bundle.open("rb") as opened:
        return past_a_limit(opened, await _object_format(git, repository))


def past_a_limit(bundle: IO[bytes], object_format: str) -> str | None:
    """Says which limit a bundle exceeds once it is expanded, if any. It raises RecordAccessError if it is damaged."""
    try:
        return _measure(bundle, _HASH_BYTES[object_format])
    except (ValueError, IndexError, struct.error, zlib.error):
        refuse("its commits are damaged")


def _measure(bundle: IO[bytes], hash_bytes: int) -> str | None:
    # The bundle's header ends in an empty line, and a pack follows it.
    while (line := bundle.readline(limits.ARCHIVE_INDEX_BYTES)) != b"\n":
        if not line.endswith(b"\n") or bundle.tell() > limits.ARCHIVE_INDEX_BYTES:
            raise ValueError
    signature, _, count = struct.unpack(">4sII", bundle.read(12))
    if signature != b"PACK":
        raise ValueError
    if count > limits.ARCHIVE_OBJECTS:
        return f"its commits hold more than {limits.ARCHIVE_OBJECTS:,} git objects"
    room = limits.ARCHIVE_BYTES
    for _ in range(count):
        room -= _skip_object(bundle, hash_bytes, room)
        if room < 0:
            return f"its commits unpack to more than {limits.in_mib(limits.ARCHIVE_BYTES)}"
    return None


def _skip_object(bundle: IO[bytes], hash_bytes: int, room: int) -> int:
    """Moves past one object and returns its expanded size. One that claims more than `room` is not read."""
    first = bundle.read(1)[0]
    kind = (first >> 4) & 0b111
    size = first & 0b1111
    if first & _MORE_FOLLOWS:
        size |= _read_number(bundle) << 4
    if size > room:
        return size
    if kind == _DELTA_BY_OFFSET:
        _read_number(bundle)
    elif kind == _DELTA_BY_NAME:
        bundle.read(hash_bytes)
    start = io.BytesIO(_inflate(bundle, size))
    if kind not in (_DELTA_BY_OFFSET, _DELTA_BY_NAME):
        return size
    _read_number(start)  # A delta begins with the size of its base, and then that of its result.
    return max(size, _read_number(start))


def _inflate(bundle: IO[bytes], size: int) -> bytes:
    """Moves past one zlib stream, which must hold `size` bytes, and returns enough of them for two numbers."""
    inflater = zlib.decompressobj()
    start = b""
    left = size
    while not inflater.eof and left >= 0:
        packed = bundle.read(_PIECE_BYTES)
        if not packed:
            break
        piece = inflater.decompress(packed)
        start += piece[: 2 * _NUMBER_BYTES - len(start)]
        left -= len(piece)
    if left != 0 or not inflater.eof:
        raise ValueError
    bundle.seek(-len(inflater.unused_data), io.SEEK_CUR)
    return start


def _read_number(source: IO[bytes]) -> int:
    """Reads a number that is stored with seven bits in each byte, the lowest first."""
    number = 0
    for place in range(_NUMBER_BYTES):
        byte = source.read(1)[0]
        number |= (byte & 0x7F) << (7 * place)
        if not byte & _MORE_FOLLOWS:
            return number
    raise ValueError


# Git LFS. The bundled commits hold only pointers, and no server has the files yet.


async def lfs_objects_in(git: Git, repository: str, revisions: Iterable[str]) -> dict[str, Path]:
    """Returns the files of the commits' LFS objects, by name.

    An object that the local store lacks is left out: it came from a server, which still has it.
    """
    store = await _lfs_store(git, repository)
    if not store.is_dir():
        return {}
    listing = ("rev-list", "--objects", "--no-object-names", *_ONLY_POINTERS, "--stdin")
    blobs = await git.run(repository, *listing, stdin=_lines(revisions))
    texts = await git.run(repository, "cat-file", "--batch", stdin=blobs.data)
    files = (_lfs_path(store, name.decode()) for name in _POINTER.findall(texts.data))
    return {file.name: file for file in files if file.is_file() and not file.is_symlink()}


def check_lfs_objects(unpacked: Path) -> None:
    """Checks each object's hash. LFS trusts its store, so a wrong object would be used for its file from then on."""
    for file in unpacked.glob("*"):
        with file.open("rb") as opened:
            if hashlib.file_digest(opened, "sha256").hexdigest() != file.name:
                refuse("one of its LFS objects is damaged")


async def place_lfs_objects(git: Git, repository: str, unpacked: Path, undo: AsyncExitStack) -> None:
    store = await _lfs_store(git, repository)
    for file in unpacked.glob("*"):
        target = _lfs_path(store, file.name)
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            # A move from another disk is a copy, which LFS must not see until it is whole.
            draft = Path(shutil.move(file, target.with_suffix(".arriving")))
            draft.rename(target)
            undo.callback(target.unlink)


async def _lfs_store(git: Git, repository: str) -> Path:
    chosen = (await git.config(repository, "lfs.storage")).text
    return layout_of(repository).common / (chosen or "lfs") / "objects"


def _lfs_path(store: Path, name: str) -> Path:
    return store / name[:2] / name[2:4] / name
