"""Puts the present places of the checkout and the store for earlier ones, wherever a digest would see their role."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from sandrun.limits import MIB
from sandrun.resume.digests import path_pattern
from sandrun.text import from_bytes, to_bytes

Grow = Callable[[int], None]
"""Is told by how many bytes each path grows, before it does, and may raise."""


def _freely(_: int) -> None:
    pass


class Relocation:
    def __init__(self, moves: Mapping[str, str]) -> None:
        """`moves` gives the new path for each old one."""
        self._moves = {to_bytes(old): to_bytes(new) for old, new in moves.items() if old != "/"}
        self._pattern = path_pattern(self._moves)
        self._as_given = moves
        self.moves_anything = any(old != new for old, new in self._moves.items())

    def spelled(self, spell: Callable[[str], str]) -> "Relocation":
        return Relocation({spell(old): spell(new) for old, new in self._as_given.items()})

    def in_json_text(self) -> "Relocation":
        return self.spelled(lambda path: json.dumps(path)[1:-1])

    def _moved(self, grow: Grow, path: re.Match[bytes]) -> bytes:
        new = self._moves[path[0]]
        grow(len(new) - len(path[0]))
        return new

    def of_value(self, value: Any, grow: Grow = _freely) -> Any:
        if isinstance(value, str) and "/" in value and self.moves_anything:
            moved, count = self._pattern.subn(partial(self._moved, grow), to_bytes(value))
            return from_bytes(moved) if count else value
        if isinstance(value, dict):
            return {self.of_value(key, grow): self.of_value(item, grow) for key, item in value.items()}
        return [self.of_value(item, grow) for item in value] if isinstance(value, list) else value

    def rewrite(self, file: Path, grow: Grow) -> int:
        """Returns by how many bytes the file grew."""
        if not self.moves_anything:
            return 0
        with file.open("rb") as source, NamedTemporaryFile(dir=file.parent, delete=False) as target:
            target.writelines(self.of_chunks(iter(partial(source.read, MIB), b""), grow))
            os.replace(target.name, file)
            return target.tell() - source.tell()

    def of_chunks(self, chunks: Iterable[bytes], grow: Grow = _freely) -> Iterator[bytes]:
        """A path may span two chunks, so the end of each is held back, with what the pattern looks behind at."""
        longest, text, done = max(map(len, self._moves)), b"", 0
        for chunk in (each for part in (filter(None, chunks), [b""]) for each in part):
            text += chunk
            settled = len(text) - longest if chunk else len(text)
            for path in self._pattern.finditer(text, done) if any(old in text for old in self._moves) else ():
                if path.start() >= settled:
                    break
                yield text[done : path.start()] + self._moved(grow, path)
                done = path.end()
            yield text[done : (done := max(done, settled))]
            text, done = text[max(0, done - 2) :], min(done, 2)
