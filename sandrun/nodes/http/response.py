"""Turns a server's answer into an `http` node's output, or into its error.

The kind of a failure, and when to send the request again, rest on the status and the headers, never on the body.
"""

import re
import time
import zlib
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from sandrun import limits
from sandrun.errors import Fault, FaultKind, HttpError
from sandrun.records.recorder import Log
from sandrun.text import from_bytes, parse_json, to_bytes

_GZIP = 16 + zlib.MAX_WBITS
_STEP_BYTES = 16 * 1024
_HINTS: dict[FaultKind, str] = {
    "auth": "the server rejects the credentials, or they lack the right; check `http.headers`, then resume",
    "quota": "the server asks for payment; see to the account, then resume",
    "request": "the server refuses the request itself; check its method, address and body",
}
_SECONDS = re.compile(r"\d{1,10}(\.\d+)?")
_EARLIEST_UNIX_TIME = 1e9
"""Some servers give a reset as a time, and others as the seconds until then."""


async def read_body(response: httpx.Response, who: str, log: Log, address: httpx.URL) -> bytes:
    """Reads, unpacks and logs the body. Even one that fails is logged as far as it came."""
    too_large = HttpError(f"{who}: the body passes the limit of {limits.in_mib(limits.HTTP_BODY_BYTES)}")
    announced = response.headers.get("content-length", "")
    if announced.isdecimal() and int(announced) > limits.HTTP_BODY_BYTES and response.request.method != "HEAD":
        raise too_large
    received = bytearray()
    page = b""
    coding = response.headers.get("content-encoding", "")
    try:
        async for chunk in response.aiter_raw():
            if len(received) + len(chunk) > limits.HTTP_BODY_BYTES:
                raise too_large
            received += chunk
        page = _unpack(bytes(received), coding, limits.HTTP_BODY_BYTES)
    except ValueError as error:
        if response.is_success:  # Otherwise the status says more.
            raise HttpError(f"{who} answered {response.status_code}, but the body {error}") from None
    finally:
        if not coding:
            page = bytes(received)
        log.write(page if response.is_success else _without_address(page, address))
    if len(page) > limits.HTTP_BODY_BYTES:
        raise too_large
    return page


def _without_address(page: bytes, url: httpx.URL) -> bytes:
    """Takes the request's path, which may be a credential, out of an error page that repeats it."""
    for private in (url.raw_path, to_bytes(url.path)):
        if len(private) >= 8:
            page = page.replace(private, b"/...")
    return page


def _unpack(body: bytes, content_encoding: str, most_bytes: int) -> bytes:
    """Undoes a Content-Encoding. httpx would take a body that is cut short, or packed in an unknown way, for whole.

    It stops as soon as it has more than `most_bytes`. Its ValueError is worded to follow "the body".
    """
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
    unpacked = bytearray()
    member = zlib.decompressobj(form)
    for at in range(0, len(packed), _STEP_BYTES):
        rest = packed[at : at + _STEP_BYTES]
        while rest:
            if member.eof:  # Padding or a further member may follow.
                rest = rest.lstrip(b"\0")
                if not rest:
                    break
                member = zlib.decompressobj(form)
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


def output_of(response: httpx.Response, data: bytes, who: str) -> Any:
    """The body of a successful answer, as data if it is JSON and otherwise as text."""
    answered = f"{who} answered {response.status_code}"
    charset = response.charset_encoding or "utf-8"
    if response.status_code == 206 and "range" not in response.request.headers:
        raise HttpError(f"{answered} with only a part of the body, though no range was asked for")
    media_type = response.headers.get("content-type", "").partition(";")[0].strip().lower()
    is_json = media_type.endswith(("/json", "+json"))
    try:
        # Bytes that are not UTF-8 pass unchanged, as a command's do.
        is_bytes = not is_json and charset in ("utf-8", "utf8", "binary", "us-ascii")
        text = from_bytes(data) if is_bytes else data.decode(charset)
    except (LookupError, ValueError):
        raise HttpError(f"{answered} with a body that cannot be read as {charset}, its charset") from None
    text = text.removeprefix("\ufeff")
    if not text.strip() or not is_json:
        return text
    try:
        return parse_json(text)
    except ValueError as error:
        raise HttpError(f"{answered} with JSON that is not valid: {error}") from None


def status_error(response: httpx.Response, who: str, log: Log) -> HttpError:
    status = response.status_code
    return HttpError(
        f"{who} answered {status} {httpx.codes.get_reason_phrase(status)}".rstrip(),
        detail=log.two_ends() or None,
        **advice_on_status(status, response.headers),
    )


def advice_on_status(status: int, headers: httpx.Headers) -> dict[str, Any]:
    """The fields of an error that say what kind it is, and whether and when to try again."""
    now = time.time()
    is_spent = headers.get("x-ratelimit-remaining", "").strip() == "0"
    wait = _retry_after(headers, now)
    fault = Fault.of_status(status)
    if status == 429 or (status == 403 and (is_spent or "retry-after" in headers)):
        fault = Fault("rate_limit")
        if wait is None and is_spent:
            wait = _until_reset(headers, now)
    if fault is None:
        retryable = None
        if status >= 400:
            retryable = status >= 500
        return {"retryable": retryable, "retry_after": wait}
    if fault.kind in _HINTS:
        return {**fault.facts(), "retry_after": wait, "hint": _HINTS[fault.kind]}
    if wait is not None:
        fault = Fault(fault.kind, now + wait)
    return {**fault.facts(), "retry_after": wait}


def advice_on_error(error: Exception) -> dict[str, Any]:
    """The same fields for a request that got no whole answer."""
    if isinstance(error, httpx.ConnectError | httpx.ProxyError):
        return Fault("network").facts()
    if isinstance(error, httpx.NetworkError | httpx.RemoteProtocolError):
        return Fault("server").facts()
    return {}


def _retry_after(headers: httpx.Headers, now: float) -> float | None:
    """The seconds that Retry-After asks for, which it gives as a number or as a date."""
    value = headers.get("retry-after", "").strip()
    if _SECONDS.fullmatch(value):
        return float(value)
    with suppress(ValueError, OverflowError):
        return _until(parsedate_to_datetime(value).timestamp(), now)
    return None


def _until_reset(headers: httpx.Headers, now: float) -> float | None:
    value = headers.get("x-ratelimit-reset", "").strip()
    if not _SECONDS.fullmatch(value):
        return None
    if float(value) < _EARLIEST_UNIX_TIME:
        return float(value)
    return _until(float(value), now)


def _until(moment: float, now: float) -> float:
    return max(0.0, round(moment - now, 3))
