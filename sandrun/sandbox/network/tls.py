"""Reads the name that a TLS client asks for. Nothing is decrypted."""

import asyncio
import ssl
from contextlib import suppress

HANDSHAKE = b"\x16"
_MOST_BYTES = 64 * 1024


async def read_hello(reader: asyncio.StreamReader, start: bytes) -> tuple[bytes, str | None]:
    """All that was read, and the server's name in it, if any. Raises ValueError if it is no TLS greeting."""
    names: list[str | None] = []
    context, incoming = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.MemoryBIO()
    context.sni_callback = lambda _socket, name, _context: names.append(name)
    # OpenSSL does the parsing. With no certificate, its handshake fails just after the callback.
    parser = context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    data = chunk = start
    while chunk and len(data) <= _MOST_BYTES:
        incoming.write(chunk)
        with suppress(ssl.SSLError):
            try:
                parser.do_handshake()
            except ssl.SSLWantReadError:
                data += (chunk := await reader.read(_MOST_BYTES))
                continue
        break
    if not names:
        raise ValueError("not a TLS greeting")
    return data, names[0]
