"""The run's commits as a git bundle. Both ways work in a scratch repository, so that the user's gains nothing."""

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
from sandrun.archive.manifest import Manifest
from sandrun.archive.paths import refuse
from sandrun.errors import GitError, RecordAccessError, RepositoryError
from sandrun.git.calls import Git
from sandrun.git.layout import layout_of


class Bundled(NamedTuple):
    anchors: list[str]
    revisions: list[str]
    """Its commits, as `git rev-list` takes them."""


async def _object_format(git: Git, repository: str) -> str:
    return (await git.run(repository, "rev-parse", "--show-object-format")).text


async def _limit_passed_by(git: Git, repository: str, bundle: Path) -> str | None:
    with bundle.open("rb") as opened:
        return past_a_limit(opened, await _object_format(git, repository))


async def _borrowing_from(git: Git, repository: str, scratch: Path) -> str:
    """A new repository that sees all the objects of `repository`."""
    common, borrower = layout_of(repository).common, scratch / "repository"
    hashes = await _object_format(git, repository)
    await git.run(scratch, "init", "--quiet", "--template=", f"--object-format={hashes}", str(borrower))
    (borrower / ".git/objects/info/alternates").write_bytes(bytes(common / "objects") + b"\n")
    if (common / "shallow").exists():
        shutil.copy(common / "shallow", borrower / ".git")
    return str(borrower)


def _lines(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


async def present(git: Git, repository: str, commits: Iterable[str]) -> list[str]:
    asked = _lines(dict.fromkeys(commits))
    listed = (await git.run(repository, "cat-file", "--batch-check", stdin=asked)).text.splitlines()
    return [words[0] for words in map(str.split, listed) if words[1] == "commit"]


async def write_bundle(git: Git, repository: str, start: str, tips: Collection[str], bundle: Path) -> Bundled:
    """Leaves out what a remote had where the run began, and writes no file if that is all.

    What the run pushed itself stays in, as a shallow clone of one branch would lack it.
    """
    own = (await git.run(repository, "rev-list", "--boundary", start, "--not", "--remotes")).text.split()
    shared = [line[1:] for line in own if line[0] == "-"] if own else [start]
    shallow = layout_of(repository).common / "shallow"
    left_out = [f"^{commit}" for commit in (*shared, *(shallow.read_text().split() if shallow.exists() else ()))]
    tips = await present(git, repository, tips)
    if (await git.run(repository, "rev-list", "--max-count=1", "--stdin", stdin=_lines([*tips, *left_out]))).text:
        scratch, refs = await _borrowing_from(git, repository, bundle.parent), [f"refs/heads/c{tip}" for tip in tips]
        await git.run(scratch, "update-ref", "--stdin", stdin=_lines(map("create {} {}".format, refs, tips)))
        await git.run(scratch, "bundle", "create", "--quiet", str(bundle), "--stdin", stdin=_lines([*refs, *left_out]))
        if fault := await _limit_passed_by(git, repository, bundle):
            fix = "history that a remote has is left out, so push what the run began from"
            raise RecordAccessError(f"the run cannot be exported, as {fault}; {fix}")
    roots = (await git.run(repository, "rev-list", "--max-parents=0", start)).text.split()
    return Bundled([*shared, start, *roots], [*tips, *left_out])


async def open_bundle(git: Git, repository: str, manifest: Manifest, bundle: Path) -> str:
    """Returns a scratch repository that has the commits of both."""
    anchors = await present(git, repository, manifest.anchors)
    if manifest.anchors and not anchors:
        fix = "if this is a shallow or an old clone of the right one, fetch more, as with `git fetch --unshallow`"
        raise RepositoryError(f"the run is of another repository: {repository} lacks {manifest.anchors[0]}; {fix}")
    scratch = await _borrowing_from(git, repository, bundle.parent)
    tips = manifest.commits
    if tips and not anchors:
        refuse("it does not say which repository it is of")
    if bundle.exists() and (fault := await _limit_passed_by(git, repository, bundle)):
        refuse(fault)
    try:
        if bundle.exists():
            await git.run(scratch, "bundle", "unbundle", str(bundle))
        wanted = _lines([*(f"{tip}^{{commit}}" for tip in tips), *(f"^{anchor}" for anchor in anchors)])
        await git.run(scratch, "rev-list", "--objects", "--quiet", "--stdin", stdin=wanted)
    except GitError as error:
        fix = "if this clone lacks those that they build on, fetch them, as with `git fetch --unshallow`"
        refuse(f"its commits cannot be read; {fix}\n{error.info.detail or error.info.message}")
    return scratch


_HASH_BYTES = {"sha1": 20, "sha256": 32}
_DELTA_BY_OFFSET, _DELTA_BY_NAME = 6, 7
_NUMBER_BYTES = 10
# Deflate packs about a thousand bytes into one at best, so a piece stays small once it is inflated.
_PIECE_BYTES = 4096


def past_a_limit(bundle: IO[bytes], hashes: str) -> str | None:
    """Which limit it passes. `hashes` is the repository's object format. Raises RecordAccessError if it is damaged."""
    try:
        return _measure(bundle, _HASH_BYTES[hashes])
    except (ValueError, IndexError, struct.error, zlib.error):
        refuse("its commits are damaged")


def _measure(bundle: IO[bytes], hash_bytes: int) -> str | None:
    while (line := bundle.readline(limits.ARCHIVE_INDEX_BYTES)) != b"\n":
        if not line.endswith(b"\n") or bundle.tell() > limits.ARCHIVE_INDEX_BYTES:
            raise ValueError
    signature, _, count = struct.unpack(">4sII", bundle.read(12))
    if signature != b"PACK":
        raise ValueError
    if count > limits.ARCHIVE_OBJECTS:
        return f"its commits hold more than {limits.ARCHIVE_OBJECTS:,} git objects"
    left = limits.ARCHIVE_BYTES
    for _ in range(count):
        if (left := left - _pass_object(bundle, hash_bytes, left)) < 0:
            return f"its commits unpack to more than {limits.in_mib(limits.ARCHIVE_BYTES)}"
    return None


def _pass_object(bundle: IO[bytes], hash_bytes: int, most: int) -> int:
    """Returns its size. One that claims more than `most` is not read."""
    first = bundle.read(1)[0]
    kind, size = first >> 4 & 7, first & 15 | (_number(bundle) << 4 if first & 128 else 0)
    if size > most:
        return size
    if kind == _DELTA_BY_OFFSET:
        _number(bundle)
    elif kind == _DELTA_BY_NAME:
        bundle.read(hash_bytes)
    start = io.BytesIO(_inflate(bundle, size))
    if kind not in (_DELTA_BY_OFFSET, _DELTA_BY_NAME):
        return size
    _number(start)  # The size of its base. That of its result follows.
    return max(size, _number(start))


def _inflate(bundle: IO[bytes], size: int) -> bytes:
    """Moves past one zlib stream, which must hold `size` bytes, and returns the first few."""
    inflater, start = zlib.decompressobj(), b""
    while not inflater.eof and size >= 0 and (packed := bundle.read(_PIECE_BYTES)):
        piece = inflater.decompress(packed)
        start, size = start + piece[: 2 * _NUMBER_BYTES - len(start)], size - len(piece)
    if size or not inflater.eof:
        raise ValueError
    bundle.seek(-len(inflater.unused_data), io.SEEK_CUR)
    return start


def _number(source: IO[bytes]) -> int:
    """Seven bits a byte, the lowest first. The top bit says that more follow."""
    number = 0
    for place in range(_NUMBER_BYTES):
        byte = source.read(1)[0]
        number |= (byte & 127) << 7 * place
        if byte < 128:
            return number
    raise ValueError


_POINTER = re.compile(rb"^version https://git-lfs\.github\.com/spec/v1\n(?:ext-.*\n)*oid sha256:([0-9a-f]{64})$", re.M)
_ONLY_POINTERS = ("--filter=object:type=blob", "--filter=blob:limit=1024")


async def lfs_objects_in(git: Git, repository: str, revisions: Iterable[str]) -> dict[str, Path]:
    """By name, those that the repository has. One that it lacks came from a server, and was never fetched."""
    store = await _store_of(git, repository)
    if not store.is_dir():
        return {}
    listing = ("rev-list", "--objects", "--no-object-names", *_ONLY_POINTERS, "--stdin")
    blobs = await git.run(repository, *listing, stdin="".join(f"{each}\n" for each in revisions).encode())
    texts = await git.run(repository, "cat-file", "--batch", stdin=blobs.data)
    files = (_place_in(store, name.decode()) for name in _POINTER.findall(texts.data))
    return {file.name: file for file in files if file.is_file() and not file.is_symlink()}


def check_lfs_objects(unpacked: Path) -> None:
    """LFS trusts its store, so a wrong object would stand for its file from then on."""
    for file in unpacked.glob("*"):
        with file.open("rb") as opened:
            if hashlib.file_digest(opened, "sha256").hexdigest() != file.name:
                refuse("one of its LFS objects is damaged")


async def place_lfs_objects(git: Git, repository: str, unpacked: Path, undo: AsyncExitStack) -> None:
    store = await _store_of(git, repository)
    for file in unpacked.glob("*"):
        target = _place_in(store, file.name)
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            # From another disk it is copied, and must not be seen until it is whole.
            draft = Path(shutil.move(file, target.with_suffix(".arriving")))
            undo.callback(draft.rename(target).unlink)


async def _store_of(git: Git, repository: str) -> Path:
    chosen = (await git.config(repository, "lfs.storage")).text
    return layout_of(repository).common / (chosen or "lfs") / "objects"


def _place_in(store: Path, name: str) -> Path:
    return store / name[:2] / name[2:4] / name
