"""The `http` node: its keys, and the request that they make. `exchange.py` sends it, once."""

import json
import re
from functools import partial
from typing import Annotated, Any, Literal, Self, get_args
from urllib.parse import quote

from pydantic import BeforeValidator, Field, model_validator

from sandrun.masking.credentials import origin_of
from sandrun.nodes.leaf import Action, LeafNode, PrepareContext, limit
from sandrun.text import as_text, to_bytes
from sandrun.workflow.fields import ALSO_TEXT, AlsoWritten, Data, HeaderName, Text, YamlModel, expand_shorthand

Method = Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
_IN_LOWER_CASE = AlsoWritten(enum=[name.lower() for name in get_args(Method)])

_ENDS_IN_AUTHORITY = r"[^/?#]*//[^/?#]*"


class HttpRequest(YamlModel):
    url: Text
    """Values inside it are percent-encoded, unless they start it."""
    method: Annotated[Method, BeforeValidator(lambda name: str(name).upper()), _IN_LOWER_CASE] = "GET"
    """POST and PATCH are not repeated by a resume."""
    headers: dict[HeaderName, str] = Field(default={})
    """Their values are never recorded."""
    query: dict[str, Any] = Field(default={})
    """Added to the URL. A list repeats the name, and null leaves it out."""
    json_: Data = Field(None, alias="json")
    """Data to send as JSON."""
    body: str | None = None
    """Text to send as it is."""

    @property
    def has_json(self) -> bool:
        return "json_" in self.model_fields_set

    @model_validator(mode="after")
    def _has_one_body(self) -> Self:
        if self.has_json and self.body is not None:
            raise ValueError("give `json` or `body`, not both")
        if (self.has_json or self.body is not None) and "method" not in self.model_fields_set:
            raise ValueError("a request with a body needs a `method`, such as POST")
        return self


class HttpNode(LeafNode):
    kind = "http"
    default_timeout = 10.0

    http: Annotated[HttpRequest, expand_shorthand("url"), ALSO_TEXT]
    """Sends one request. Any final status but 2xx fails."""

    @property
    def is_safe_to_repeat(self) -> bool:
        return self.http.method not in ("POST", "PATCH")

    @property
    def label(self) -> str:
        return f"http {self.http.method}"

    def templates(self) -> dict[str, Any]:
        parts = {name: getattr(self.http, name) for name in ("url", "headers", "query", "body")}
        return {"http": {**parts, "json": self.http.json_}}

    def prepare(self, context: PrepareContext) -> Action:
        from sandrun.nodes.http.exchange import HARMLESS_HEADERS, send  # It brings in httpx.

        request = self.http
        render = context.render
        url = render.text(request.url, "http.url", _escape_in_url).strip()
        headers = {name: render.text(text, f"http.headers.{name}").strip() for name, text in request.headers.items()}
        query = _query_pairs(render.value(request.query, "http.query"))
        body = None if request.body is None else render.text(request.body, "http.body")
        if request.has_json:
            body = json.dumps(render.value(request.json_, "http.json"), ensure_ascii=False)
            if "content-type" not in map(str.lower, headers):
                headers["Content-Type"] = "application/json"
        given = {
            "request": f"{request.method} {origin_of(url) or '(not a URL)'}",
            "headers": {name: value if name.lower() in HARMLESS_HEADERS else "***" for name, value in headers.items()},
            "body": body,
        }
        return Action(given, partial(send, request.method, limit(self.timeout), url, query, headers, body))


def _query_pairs(query: dict[str, Any]) -> list[tuple[str, str]]:
    """A list repeats its name, and null leaves it out."""
    pairs = []
    for name, value in query.items():
        items = value if isinstance(value, list) else [value]
        pairs += [(name, as_text(item)) for item in items if item is not None]
    return pairs


def _escape_in_url(value: str, rendered: list[str]) -> str:
    """Escapes a value that follows the `rendered` parts of a URL. Only one that starts the URL is taken as it is."""
    before = "".join(rendered).lstrip()
    if not before:
        return value
    if value in (".", "..") and "?" not in before:
        raise ValueError(f"the value {value!r} would change the URL's path")
    is_host = re.fullmatch(_ENDS_IN_AUTHORITY, before) and "@" not in before
    if is_host:
        return quote(to_bytes(value), safe=":[]")  # It may have a port, or be an IPv6 address.
    return quote(to_bytes(value), safe="")
