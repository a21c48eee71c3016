"""Sends an `http` node's request once, and turns the answer into the node's output or its error.

The request goes through the user's proxy if there is one, and follows redirects.
The kind of a failure, and when to send the request again, rest on the status and the headers, never on the body.
"""

import asyncio
import math
import re
import time
import zlib
from contextlib import aclosing, suppress
from email.message import Message
from email.utils import parsedate_to_datetime
from functools import cache
from ssl import SSLContext
from typing import Any
from urllib.parse import urlencode
from urllib.request import getproxies

import httpx

from sandrun import __version__, limits
from sandrun.durations import format_duration
from sandrun.errors import Fault, FaultKind, HttpError, NodeTimeoutError
from sandrun.masking.credentials import origin_of
from sandrun.nodes.leaf import RunContext
from sandrun.process.no_proxy import is_exempt
from sandrun.records.recorder import Log
from sandrun.text import from_bytes, parse_json, to_bytes

_MOST_REDIRECTS = 10
_LOGIN_PATH = re.compile(
    r"/((wp-|service)?log[-_]?[io]n|sign[-_]?in|sso|authorize|openid-connect/auth|sessions?/new)(\.(php|aspx?|jsp|action))?([/;]|\Z)",
    re.IGNORECASE,
)
# Any header of the author's may be a credential, so only these cross to another origin or enter the record.
HARMLESS_HEADERS = {"accept", "accept-encoding", "content-length", "content-type", "host", "user-agent"}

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


async def send(
    method: str,
    seconds: float,
    url: str,
    query: list[tuple[str, str]],
    headers: dict[str, str],
    body: str | None,
    context: RunContext,
) -> Any:
    """Returns the node's output. `seconds` limits the whole exchange, with its redirects."""
    who = f"{method} {origin_of(url)}"
    address = _build_url(url, query)
    header_lines = _build_headers(headers)

    async def trace(event: str, _: Any) -> None:
        if event.endswith("send_request_headers.started"):
            context.effects.begin()

    try:
        transport = _ProxyTransport(_certificates())
    except (OSError, ValueError) as error:
        raise HttpError(f"{who}: the certificate variables are not usable ({type(error).__name__})") from None
    usual = {"User-Agent": f"sandrun/{__version__}", "Accept-Encoding": "gzip, deflate"}
    client = httpx.AsyncClient(transport=transport, timeout=None, headers=usual)
    content = None if body is None else _build_body(body, headers)
    request = client.build_request(method, address, headers=header_lines, content=content, extensions={"trace": trace})
    try:
        with context.record.logs(live=False) as (log, _):
            async with client, asyncio.timeout(None if math.isinf(seconds) else seconds):
                response = await _follow_redirects(client, request, who, context)
                async with aclosing(response):
                    data = await read_body(response, who, log, address)
    except TimeoutError:
        raise _timeout_error(who, seconds, was_sent=context.effects.have_begun) from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        what = "could not connect" if isinstance(error, httpx.ConnectError) else "failed"
        raise HttpError(f"{who} {what}: {_root_cause(error)}", **_advice_on_error(error)) from None
    if not response.is_success:
        raise _status_error(response, who, log)
    return _output_of(response, data, who)


def _build_url(text: str, query: list[tuple[str, str]]) -> httpx.URL:
    with suppress(httpx.InvalidURL, UnicodeError):
        url = httpx.URL(text)
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 65536:
            if not query:
                return url
            added = urlencode([(to_bytes(name), to_bytes(value)) for name, value in query]).encode()
            return url.copy_with(query=b"&".join(filter(None, [url.query, added])))
    raise HttpError("`http.url` is not a valid http:// or https:// address", retryable=False)


def _build_headers(headers: dict[str, str]) -> list[tuple[bytes, bytes]]:
    for name, value in headers.items():
        if re.search(r"[\x00-\x08\x0a-\x1f\x7f]", value):
            raise HttpError(f"the header {name} holds a line break or a control character", retryable=False)
    return [(name.encode(), to_bytes(value)) for name, value in headers.items()]


def _build_body(body: str, headers: dict[str, str]) -> bytes:
    """The body in the charset that its Content-Type names."""
    declared = Message()
    declared["content-type"] = next((value for name, value in headers.items() if name.lower() == "content-type"), "")
    charset = declared.get_content_charset("utf-8")
    try:
        return to_bytes(body) if charset == "utf-8" else body.encode(charset, "surrogateescape")
    except (LookupError, ValueError):
        raise HttpError(
            f"the body cannot be written in {charset}, its Content-Type's charset", retryable=False
        ) from None


@cache
def _certificates() -> SSLContext:
    return httpx.create_ssl_context()


async def _follow_redirects(
    client: httpx.AsyncClient, request: httpx.Request, who: str, context: RunContext
) -> httpx.Response:
    for _ in range(_MOST_REDIRECTS + 1):
        response = await client.send(request, stream=True)
        following = response.next_request
        if following is None:
            return response
        await response.aclose()
        target = origin_of(str(following.url))
        _check_redirect(response, following, who)
        if target != origin_of(str(request.url)):
            for name in set(following.headers) - HARMLESS_HEADERS:
                del following.headers[name]
            client.cookies.clear()
            body = await following.aread()
            if context.record.recorder.masker.holds_secret(body):
                raise HttpError(f"{who} redirects to {target}, and its body holds a secret", retryable=False)
        elif "cookie" in request.headers:
            following.headers.setdefault("cookie", request.headers["cookie"])
        request = following
    raise HttpError(f"{who} redirects more than {_MOST_REDIRECTS} times", retryable=False)


def _check_redirect(response: httpx.Response, following: httpx.Request, who: str) -> None:
    """Refuses a redirect after which an answer of 200 would say nothing about the request."""
    request = response.request
    status = response.status_code
    target = origin_of(str(following.url))
    if _is_login(following.url) and not _is_login(request.url):
        message = f"{who} is redirected to a login page at {target} ({status}); check its credentials"
        raise HttpError(message, kind="auth", retryable=False)
    # Only 303 says that the request was carried out, and that its result is to be fetched.
    if status != 303 and following.method != request.method:
        message = f"{who} is redirected to {target} ({status}); following would drop the request"
        raise HttpError(f"{message}, so check `http.url` and its credentials", retryable=False)


def _is_login(url: httpx.URL) -> bool:
    return bool(_LOGIN_PATH.search(url.path)) or url.host.startswith(("login.", "signin.", "sso."))


def _timeout_error(who: str, seconds: float, was_sent: bool) -> NodeTimeoutError:
    within = f"within its timeout of {format_duration(seconds)}"
    if was_sent:
        return NodeTimeoutError(f"{who} did not finish {within}")
    return NodeTimeoutError(f"{who} did not connect {within}", **Fault("network").facts())


def _root_cause(error: BaseException) -> str:
    """The words of the innermost error, which httpx wraps in several of its own."""
    if isinstance(error, BaseExceptionGroup):
        return _root_cause(error.exceptions[0])
    inner = error.__cause__ or error.__context__
    if inner:
        return _root_cause(inner)
    if isinstance(error, ConnectionRefusedError):
        return "Connection refused"
    return str(error) or type(error).__name__


class _ProxyTransport(httpx.AsyncBaseTransport):
    """Sends each request through the proxy that the environment names for its URL."""

    def __init__(self, certificates: SSLContext) -> None:
        self._certificates = certificates
        self._proxies = getproxies()
        self._transports: dict[str | None, httpx.AsyncHTTPTransport] = {}

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        proxy = self._proxies.get(request.url.scheme) or self._proxies.get("all")
        if proxy and is_exempt(request.url, self._proxies.get("no", "")):
            proxy = None
        if proxy not in self._transports:
            self._transports[proxy] = self._connect_through(proxy)
        return await self._transports[proxy].handle_async_request(request)

    def _connect_through(self, proxy: str | None) -> httpx.AsyncHTTPTransport:
        if proxy and "://" not in proxy:
            proxy = f"http://{proxy}"
        try:
            return httpx.AsyncHTTPTransport(verify=self._certificates, proxy=proxy)
        except (ImportError, ValueError, httpx.InvalidURL) as error:
            kind = type(error).__name__
        # This is not chained to the error, whose words may hold the proxy's password.
        raise httpx.UnsupportedProtocol(f"the proxy variables are not usable ({kind})")

    async def aclose(self) -> None:
        for transport in self._transports.values():
            await transport.aclose()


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
    """Decompresses data, and stops once it has more than `most_bytes`. `form` is zlib's `wbits`."""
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


def _output_of(response: httpx.Response, data: bytes, who: str) -> Any:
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


def _status_error(response: httpx.Response, who: str, log: Log) -> HttpError:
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


def _advice_on_error(error: Exception) -> dict[str, Any]:
    """The fields of an error, as in `advice_on_status`, for a request that got no whole answer."""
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
