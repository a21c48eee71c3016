"""Measures what a git bundle expands to. git has no limit for that, and a few bytes of a delta can make gigabytes.

The formats are those of `gitformat-bundle` and `gitformat-pack`. Whether the objects are sound is left to git.
"""

import io
import struct
import zlib
from typing import IO

from sandrun import limits
from sandrun.maintenance.archive.paths import refuse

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
