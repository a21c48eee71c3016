"""Sends an `http` node's request once, through the user's proxy if there is one, and follows its redirects."""

import asyncio
import math
import re
from contextlib import aclosing, suppress
from email.message import Message
from functools import cache
from ssl import SSLContext
from typing import Any
from urllib.parse import urlencode
from urllib.request import getproxies

import httpx

from sandrun import __version__
from sandrun.durations import format_duration
from sandrun.errors import Fault, HttpError, NodeTimeoutError
from sandrun.masking.credentials import origin_of
from sandrun.nodes.contexts import RunContext
from sandrun.nodes.http.response import advice_on_error, output_of, read_body, status_error
from sandrun.process.no_proxy import is_exempt
from sandrun.text import to_bytes

_MOST_REDIRECTS = 10
_LOGIN_PATH = re.compile(
    r"/((wp-|service)?log[-_]?[io]n|sign[-_]?in|sso|authorize|openid-connect/auth|sessions?/new)(\.(php|aspx?|jsp|action))?([/;]|\Z)",
    re.IGNORECASE,
)
# Any header of the author's may be a credential, so only these cross to another origin or enter the record.
HARMLESS_HEADERS = {"accept", "accept-encoding", "content-length", "content-type", "host", "user-agent"}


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
        raise HttpError(f"{who} {what}: {_root_cause(error)}", **advice_on_error(error)) from None
    if not response.is_success:
        raise status_error(response, who, log)
    return output_of(response, data, who)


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
