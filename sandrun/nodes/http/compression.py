"""Unpacks an HTTP body. httpx would take one that is cut short, or packed in an unknown way, for the whole text."""

import zlib

_GZIP = 16 + zlib.MAX_WBITS
_STEP_BYTES = 16 * 1024


def unpack(body: bytes, content_encoding: str, most_bytes: int) -> bytes:
    """Stops as soon as it has more than `most_bytes`. Raises ValueError, worded to follow "the body"."""
    for coding in reversed(content_encoding.lower().replace(",", " ").split()):
        if not body or len(body) > most_bytes:
            break
        if coding in ("gzip", "x-gzip"):
            body = _inflate(body, _GZIP, most_bytes)
        elif coding == "deflate":  # Servers send it with zlib's header or without.
            has_header = body[0] & 0x0F == zlib.DEFLATED and int.from_bytes(body[:2]) % 31 == 0
            body = _inflate(body, zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS, most_bytes)
        elif coding in ("br", "zstd", "compress", "x-compress", "dcb", "dcz"):
            raise ValueError(f"is compressed with {coding}; only gzip and deflate can be read")
    return body


def _inflate(packed: bytes, form: int, most_bytes: int) -> bytes:
    unpacked, member = bytearray(), zlib.decompressobj(form)
    for at in range(0, len(packed), _STEP_BYTES):
        rest = packed[at : at + _STEP_BYTES]
        while rest := rest.lstrip(b"\0") if member.eof else rest:
            member = zlib.decompressobj(form) if member.eof else member
            try:
                unpacked += member.decompress(rest)
            except zlib.error as error:
                raise ValueError(f"cannot be decompressed: {error}") from None
            if len(unpacked) > most_bytes:
                return bytes(unpacked)
            rest = member.unused_data
    if not member.eof:
        raise ValueError("is cut short: its compressed data stops before the end")
    return bytes(unpacked)
