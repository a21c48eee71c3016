"""Sends an `http` node's request, once, and reads the answer."""

import asyncio
import math
import re
from contextlib import aclosing, suppress
from email.message import Message
from functools import cache
from ssl import SSLContext
from typing import Any
from urllib.parse import urlencode

import httpx

from sandrun import __version__, limits
from sandrun.durations import format_duration
from sandrun.errors import Fault, HttpError, NodeTimeoutError
from sandrun.nodes.contexts import RunContext
from sandrun.nodes.http.compression import unpack
from sandrun.nodes.http.faults import advice_on_error, advice_on_status
from sandrun.nodes.http.proxies import ProxyTransport
from sandrun.nodes.urls import origin_of
from sandrun.records.recorder import Log
from sandrun.text import from_bytes, parse_json, to_bytes

_MOST_REDIRECTS = 10
_LOGIN_PATH = re.compile(
    r"/((wp-|service)?log[-_]?[io]n|sign[-_]?in|sso|authorize|openid-connect/auth|sessions?/new)(\.(php|aspx?|jsp|action))?([/;]|\Z)",
    re.IGNORECASE,
)
# Any header of the author's may be a credential, so only these cross to another origin or enter the record.
HARMLESS_HEADERS = {"accept", "accept-encoding", "content-length", "content-type", "host", "user-agent"}


def _build_url(text: str, query: list[tuple[str, str]]) -> httpx.URL:
    with suppress(httpx.InvalidURL, UnicodeError):
        url = httpx.URL(text)
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 65536:
            added = urlencode([(to_bytes(name), to_bytes(value)) for name, value in query]).encode()
            return url.copy_with(query=b"&".join(filter(None, [url.query, added]))) if added else url
    raise HttpError("`http.url` is not a valid http:// or https:// address", retryable=False)


def _build_headers(headers: dict[str, str]) -> list[tuple[bytes, bytes]]:
    for name, value in headers.items():
        if re.search(r"[\x00-\x08\x0a-\x1f\x7f]", value):
            raise HttpError(f"the header {name} holds a line break or a control character", retryable=False)
    return [(name.encode(), to_bytes(value)) for name, value in headers.items()]


def _build_body(body: str, headers: dict[str, str]) -> bytes:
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


async def send(
    method: str,
    seconds: float,
    url: str,
    query: list[tuple[str, str]],
    headers: dict[str, str],
    body: str | None,
    context: RunContext,
) -> Any:
    who = f"{method} {origin_of(url)}"
    address, lines = _build_url(url, query), _build_headers(headers)

    async def trace(event: str, _: Any) -> None:
        if event.endswith("send_request_headers.started"):
            context.note_acting()

    try:
        transport = ProxyTransport(_certificates())
    except (OSError, ValueError) as error:
        raise HttpError(f"{who}: the certificate variables are not usable ({type(error).__name__})") from None
    usual = {"User-Agent": f"sandrun/{__version__}", "Accept-Encoding": "gzip, deflate"}
    client = httpx.AsyncClient(transport=transport, timeout=None, headers=usual)
    content = None if body is None else _build_body(body, headers)
    request = client.build_request(method, address, headers=lines, content=content, extensions={"trace": trace})
    try:
        with context.logs(live=False) as (log, _):
            async with client, asyncio.timeout(None if math.isinf(seconds) else seconds):
                response = await _follow_redirects(client, request, who, context)
                async with aclosing(response):
                    data = await _read_body(response, who, log, address)
    except TimeoutError:
        stage, advice = ("finish", {}) if context.has_acted else ("connect", Fault("network").facts())
        message = f"{who} did not {stage} within its timeout of {format_duration(seconds)}"
        raise NodeTimeoutError(message, **advice) from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        what = "could not connect" if isinstance(error, httpx.ConnectError) else "failed"
        raise HttpError(f"{who} {what}: {_root_cause(error)}", **advice_on_error(error)) from None
    if not response.is_success:
        raise _status_error(response, who, log)
    return _output(response, data, who)


async def _follow_redirects(
    client: httpx.AsyncClient, request: httpx.Request, who: str, context: RunContext
) -> httpx.Response:
    for _ in range(_MOST_REDIRECTS + 1):
        response = await client.send(request, stream=True)
        if (following := response.next_request) is None:
            return response
        await response.aclose()
        target = origin_of(str(following.url))
        _check_redirect(response, following, who)
        if target != origin_of(str(request.url)):
            for name in set(following.headers) - HARMLESS_HEADERS:
                del following.headers[name]
            client.cookies.clear()
            body = await following.aread()
            if context.recorder.masker.holds_secret(body):
                raise HttpError(f"{who} redirects to {target}, and its body holds a secret", retryable=False)
        elif "cookie" in request.headers:
            following.headers.setdefault("cookie", request.headers["cookie"])
        request = following
    raise HttpError(f"{who} redirects more than {_MOST_REDIRECTS} times", retryable=False)


def _check_redirect(response: httpx.Response, following: httpx.Request, who: str) -> None:
    """A page that answers 200 at the end of these says nothing about the request."""
    request, status, target = response.request, response.status_code, origin_of(str(following.url))
    if _is_login(following.url) and not _is_login(request.url):
        message = f"{who} is redirected to a login page at {target} ({status}); check its credentials"
        raise HttpError(message, kind="auth", retryable=False)
    # Only 303 says that the request was carried out, and that its result is to be fetched.
    if status != 303 and following.method != request.method:
        message = f"{who} is redirected to {target} ({status}); following would drop the request"
        raise HttpError(f"{message}, so check `http.url` and its credentials", retryable=False)


def _is_login(url: httpx.URL) -> bool:
    return bool(_LOGIN_PATH.search(url.path)) or url.host.startswith(("login.", "signin.", "sso."))


async def _read_body(response: httpx.Response, who: str, log: Log, address: httpx.URL) -> bytes:
    too_large = HttpError(f"{who}: the body passes the limit of {limits.in_mib(limits.HTTP_BODY_BYTES)}")
    announced = response.headers.get("content-length", "")
    if announced.isdecimal() and int(announced) > limits.HTTP_BODY_BYTES and response.request.method != "HEAD":
        raise too_large
    received, data = bytearray(), None
    coding = response.headers.get("content-encoding", "")
    try:
        async for chunk in response.aiter_raw():
            if len(received) + len(chunk) > limits.HTTP_BODY_BYTES:
                raise too_large
            received += chunk
        data = unpack(bytes(received), coding, limits.HTTP_BODY_BYTES)
    except ValueError as error:
        if response.is_success:  # Otherwise the status says more.
            raise HttpError(f"{who} answered {response.status_code}, but the body {error}") from None
    finally:
        page = data or (b"" if coding else bytes(received))
        log.write(page if response.is_success else _without_address(page, address))
    if len(page) > limits.HTTP_BODY_BYTES:
        raise too_large
    return page


def _output(response: httpx.Response, data: bytes, who: str) -> Any:
    answered, charset = f"{who} answered {response.status_code}", response.charset_encoding or "utf-8"
    if response.status_code == 206 and "range" not in response.request.headers:
        raise HttpError(f"{answered} with only a part of the body, though no range was asked for")
    media_type = response.headers.get("content-type", "").partition(";")[0].strip().lower()
    is_json = media_type.endswith(("/json", "+json"))
    try:
        # Bytes that are not UTF-8 pass unchanged, as a command's do.
        is_bytes = not is_json and charset in ("utf-8", "utf8", "binary", "us-ascii")
        text = (from_bytes(data) if is_bytes else data.decode(charset)).removeprefix("\ufeff")
    except (LookupError, ValueError):
        raise HttpError(f"{answered} with a body that cannot be read as {charset}, its charset") from None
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


def _without_address(page: bytes, url: httpx.URL) -> bytes:
    """Error pages like to repeat the path that was asked for."""
    for private in (url.raw_path, to_bytes(url.path)):
        page = page.replace(private, b"/...") if len(private) >= 8 else page
    return page


def _root_cause(error: BaseException) -> str:
    while (
        inner := error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__ or error.__context__
    ):
        error = inner
    if isinstance(error, ConnectionRefusedError):
        return "Connection refused"
    return str(error) or type(error).__name__
