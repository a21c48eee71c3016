"""Reads a JSON result as it streams by, leaving out the outputs, which may be of any size."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

_TOKEN = re.compile(rb'"[^"]*"?|[][{}:,]')
_OUTPUT_DEPTHS = (1, 3, 5)
"""Where the run has its output, each node, and each item or round."""


def skim_result(chunks: Iterable[bytes]) -> dict[str, Any] | None:
    """The result with null for what is left out, or None if it is not whole."""
    kept = bytearray()
    depth, skipping_at, is_in_string = 0, None, False
    for chunk, plain in _without_escaped_quotes(chunks):
        start = 0
        # A string that goes on from the last chunk is opened again.
        for token in _TOKEN.finditer(b'"' + plain if is_in_string else b" " + plain):
            text, end = token[0], token.end() - 1
            is_in_string = text[:1] == b'"' and (len(text) == 1 or text[-1:] != b'"')
            if skipping_at == depth and text in (b",", b"}"):
                skipping_at, start = None, end - 1
            elif skipping_at is None and text == b":":
                kept += chunk[start:end]
                start = end
                if depth in _OUTPUT_DEPTHS and kept.endswith(b'"output":'):
                    kept += b"null"
                    skipping_at = depth
            depth += (text in (b"{", b"[")) - (text in (b"}", b"]"))
        if skipping_at is None:
            kept += chunk[start:]
    try:
        result: dict[str, Any] = json.loads(kept)
    except ValueError:
        return None
    return result


def _without_escaped_quotes(chunks: Iterable[bytes]) -> Iterator[tuple[bytes, bytes]]:
    """Each chunk, and a copy of the same length in which every quote opens or closes a string."""
    held = b""
    for chunk in chunks:
        chunk = held + chunk
        plain = chunk.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        held = b"\\" if plain.endswith(b"\\") else b""
        yield chunk[: len(chunk) - len(held)], plain[: len(plain) - len(held)]
