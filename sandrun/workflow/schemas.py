"""`output_schema`: checking a schema, finding the JSON in an answer, and checking that against it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from jsonschema import Draft202012Validator, SchemaError, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from sandrun.errors import OutputError
from sandrun.text import parse_json

_FENCE = re.compile(r"^[ \t]*```+[ \t]*\w*[ \t]*\r?$", re.MULTILINE)
_JSON_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|[\[\]{}]')
_OPENS_JSON = re.compile(r'\{\s*["}]|\[[\s\d.,eE+-]*+(?:["\[\]{]|true|false|null)')


def check_schema(schema: Any) -> None:
    """Raises ValueError if `schema` is not a JSON Schema that stands on its own."""
    if not isinstance(schema, dict):
        raise ValueError("expected a JSON Schema, or the name of a file that holds one")
    if not isinstance(schema.get("$schema", ""), str):
        raise ValueError("`$schema` takes the URL of a draft of JSON Schema")
    try:
        _validator_class(schema).check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"invalid JSON Schema at {error.json_path}: {error.message}") from None
    root = Resource.from_contents(schema, default_specification=DRAFT202012)
    _check_references_and_patterns(root, Registry().resolver_with_root(root))


def _check_references_and_patterns(resource: Resource[Any], resolver: Any) -> None:
    resolver = resolver.in_subresource(resource)
    keywords = resource.contents if isinstance(resource.contents, dict) else {}
    for keyword in ("$ref", "$dynamicRef"):
        reference = keywords.get(keyword)
        if isinstance(reference, str):
            try:
                resolver.lookup(reference)
            except Unresolvable:
                fix = "sandrun fetches nothing, so copy it under `$defs`"
                raise ValueError(f"the `{keyword}` {reference} is not in this schema; {fix}") from None
    for pattern in keywords.get("patternProperties", ()):  # The older drafts do not check these themselves.
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"invalid JSON Schema: the pattern {pattern!r} is not valid ({error})") from None
    for inner in resource.subresources():
        _check_references_and_patterns(inner, resolver)


def _validator_class(schema: dict[str, Any]) -> Any:
    return validators.validator_for(schema, default=Draft202012Validator)


def request_for(schema: dict[str, Any]) -> str:
    """Returns what an agent is told at the end of its prompt. `test --from-run` knows it by its wording."""
    spelled = json.dumps(schema, ensure_ascii=False)
    return f"End your answer with one JSON value, in a ```json block, that fits this JSON Schema:\n{spelled}"


def checked(value: Any, schema: dict[str, Any]) -> Any:
    """Returns `value` if it fits the schema, or raises OutputError."""
    # An empty registry has no way to fetch.
    validator = _validator_class(schema)(schema, registry=Registry())
    try:
        error: ValidationError | None = best_match(validator.iter_errors(value))
    except RecursionError:
        raise OutputError("the output or its `output_schema` is nested too deeply to check") from None
    if error:
        raise OutputError(f"the output does not fit `output_schema` at {error.json_path}", detail=error.message)
    return value


def parse_output(text: str, schema: dict[str, Any], *, in_prose: bool) -> Any:
    """Returns the data in `text`. In prose only the last JSON counts: an earlier one is a draft or an example."""
    request = request_for(schema)
    if request in text:  # This is an echo of the prompt, in which the schema would pass for the answer.
        text = text.replace(request, "").rstrip()
    check = _checked_answer if in_prose else checked
    try:
        return check(parse_json(text), schema)
    except ValueError as error:
        reason = str(error)
    if in_prose and (candidate := _last_candidate(text, schema)) is not None:
        try:
            return check(parse_json(candidate), schema)
        except ValueError as error:
            reason = str(error)
    if schema.get("type") == "string":
        return checked(text, schema)
    raise OutputError(f"the output holds no valid JSON, which `output_schema` asks for ({reason})")


def _checked_answer(value: Any, schema: dict[str, Any]) -> Any:
    """Does what `checked` does, but also refuses an echo of the schema, which could fit if no key is required."""
    if _is_echo(value, schema):
        raise OutputError("the answer only echoes the `output_schema`, and holds no data that fits it")
    return checked(value, schema)


def _is_echo(value: Any, schema: dict[str, Any]) -> bool:
    """Tells whether `value` is the schema, a part of it, or the schema with values filled in under `properties`."""
    if not isinstance(value, dict) or not value:
        return False
    if value == schema:
        return True
    wanted = schema.get("properties")
    if not isinstance(wanted, dict) or not wanted or value.keys() & wanted.keys():
        return False
    given = value.get("properties")
    return value.items() <= schema.items() or (isinstance(given, dict) and bool(given.keys() & wanted.keys()))


class _Span(NamedTuple):
    start: int
    end: int
    is_a_block: bool
    """Whether it has its lines to itself."""


def _last_candidate(text: str, schema: dict[str, Any]) -> str | None:
    """Returns the last fenced block of JSON, or the last bracketed span if that comes later."""
    span = _last_span(text, schema)
    fences = list(_FENCE.finditer(text))
    for opening, closing in reversed(list(zip(fences[::2], fences[1::2], strict=False))):
        if span and span.start > closing.start():
            break
        block = text[opening.end() : closing.start()]
        with suppress(ValueError, RecursionError):
            json.loads(block)
            return block
    if span is None:
        return None
    return text[span.start : span.end]


def _last_span(text: str, schema: dict[str, Any]) -> _Span | None:
    wanted_bracket = {"object": "{", "array": "["}.get(str(schema.get("type")), "")
    last = None
    for span in _bracketed_spans(text):
        if not span.is_a_block:
            if not text.startswith(wanted_bracket, span.start):
                continue
            # Brackets inside a later sentence, such as "see [1]", do not displace a block of its own.
            if last and last.is_a_block and not _is_introduced(text, span.start):
                continue
        last = span
    return last


def _is_introduced(text: str, start: int) -> bool:
    """Tells whether the value at `start` follows a colon, as in "Corrected: {...}", or is indented on its own line."""
    return text[max(0, start - 40) : start].rstrip(" \t*`").endswith((":", "\n"))


def _bracketed_spans(text: str) -> Iterator[_Span]:
    """Yields each outermost span that opens like JSON."""
    end = 0
    while opening := _OPENS_JSON.search(text, end):
        start = opening.start()
        end = _end_of_span(text, start)
        is_a_block = text[start - 1 : start] in ("", "\n") and text[end : end + 1] in ("", "\r", "\n")
        yield _Span(start, end, is_a_block)


def _end_of_span(text: str, start: int) -> int:
    """Returns where the brackets that open at `start` close.

    If they never do, the span runs to the end of the text, so that no part of it passes for the answer.
    """
    depth = 0
    for token in _JSON_TOKEN.finditer(text, start):
        if token[0] in ("[", "{"):
            depth += 1
        elif token[0] in ("]", "}"):
            depth -= 1
        if depth == 0:
            return token.end()
    return len(text)
