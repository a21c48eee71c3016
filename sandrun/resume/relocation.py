"""Replaces the old paths of a run's checkout and store with their new ones.

It finds paths with the pattern that the digests use, so that a moved value keeps its digest.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from sandrun.engine.digests import path_pattern
from sandrun.limits import MIB
from sandrun.text import from_bytes, to_bytes

Grow = Callable[[int], None]
"""This callback is told by how many bytes each path is about to grow, and may raise to stop that."""


def _freely(_: int) -> None:
    """This is the default `Grow`, which sets no limit."""


class Relocation:
    def __init__(self, moves: Mapping[str, str]) -> None:
        """`moves` gives the new path for each old one."""
        self._moves = {to_bytes(old): to_bytes(new) for old, new in moves.items() if old != "/"}
        self._pattern = path_pattern(self._moves)
        self._as_given = moves
        self.moves_anything = any(old != new for old, new in self._moves.items())

    def escaped(self, escape: Callable[[str], str]) -> "Relocation":
        """Returns the same moves for text in which paths are escaped, such as a glob."""
        return Relocation({escape(old): escape(new) for old, new in self._as_given.items()})

    def in_json_text(self) -> "Relocation":
        """Returns the same moves for JSON that is rewritten without being parsed, where paths are still escaped."""
        return self.escaped(lambda path: json.dumps(path)[1:-1])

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
        if isinstance(value, list):
            return [self.of_value(item, grow) for item in value]
        return value

    def rewrite(self, file: Path, grow: Grow) -> int:
        """Replaces the paths in a file, and returns by how many bytes it grew."""
        if not self.moves_anything:
            return 0
        with file.open("rb") as source, NamedTemporaryFile(dir=file.parent, delete=False) as target:
            target.writelines(self.of_chunks(iter(partial(source.read, MIB), b""), grow))
            os.replace(target.name, file)
            return target.tell() - source.tell()

    def of_chunks(self, chunks: Iterable[bytes], grow: Grow = _freely) -> Iterator[bytes]:
        """Moves the paths in a stream. A path may span two chunks, so the end of each is held back."""
        longest = max(map(len, self._moves))
        text = b""
        done = 0
        # The one empty chunk marks the end, where nothing is held back.
        for chunk in chain(filter(None, chunks), [b""]):
            text += chunk
            safe_end = len(text) - longest if chunk else len(text)
            if any(old in text for old in self._moves):
                for path in self._pattern.finditer(text, done):
                    if path.start() >= safe_end:
                        break
                    yield text[done : path.start()] + self._moved(grow, path)
                    done = path.end()
            end = max(done, safe_end)
            yield text[done:end]
            # Two bytes that were already yielded are kept, for the pattern to look behind at.
            done = min(end, 2)
            text = text[end - done :]
