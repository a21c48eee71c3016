"""Reads YAML into plain containers that remember their positions, with every scalar kept as it was spelled."""

import math
import re
import shlex
from collections.abc import Iterator
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

import yaml

from sandrun import limits
from sandrun.errors import Problem, WorkflowError
from sandrun.text import parse_json

Position = tuple[int, int]
Location = tuple[str | int, ...]

_Parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_CONSTANTS = {"true": True, "false": False, "null": None, "~": None}
_PROSE_KEYS = {"prompt", "ask", "fail", "message"}
_TEXT_KEYS = {*_PROSE_KEYS, "run", "value", "output", "stdin", "body", "fallback", "default"}
_COMMENT = re.compile(r"[ \t]+(#[^\n]*)")
_ARGV_KEYS = {"run", "check", "args", "command"}
_END_OF_ENTRY = re.compile(r"\s*[,}]")
_NEEDS_QUOTES = 'a value that starts with {{ needs quotes: "{{ ... }}"'
_STANDARD_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "map", "seq", "int", "float", "bool", "null")}


class Unquoted(str):
    """A scalar without quotes: text where text is wanted, and elsewhere perhaps a number, a boolean or null."""


class YamlMapping(dict[str, Any]):
    """A mapping that knows the line and column of each key."""

    def __init__(self) -> None:
        self.positions: dict[str | int, Position] = {}
        self.cut_off: dict[str, str] = {}
        """The keys that look like the rest of the text before their comma, each with the message that says so."""


class YamlList(list[Any]):
    """A list that knows the line and column of each entry."""

    def __init__(self) -> None:
        self.positions: dict[str | int, Position] = {}


def as_data(value: Any) -> Any:
    """Turns a YAML value into JSON data. Only JSON's spellings count, so `no`, `007` and `1:30` stay text."""
    if isinstance(value, dict):
        return {key: as_data(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_data(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if value.lower() in _CONSTANTS:
        return _CONSTANTS[value.lower()]
    try:
        return parse_json(value)
    except ValueError:
        return str(value)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = None
        if not text.replace("\n", "").isprintable():
            style = '"'  # In any other style, YAML would turn a rare line break into a plain one.
        elif "\n" in text:
            style = "|"
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def as_yaml(data: Any) -> str:
    """Writes JSON data as a person would in a workflow file."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=math.inf)


class Document:
    """One parsed YAML file, and the problems that have been found in it so far."""

    def __init__(self, text: str, file: str) -> None:
        self.file = file
        self.problems: list[Problem] = []
        self.borrowed: dict[Location, Document] = {}
        """For each key that was taken from a settings file, that file. A problem with the key is reported there."""
        builder = _Builder(re.sub(r"\r\n?", "\n", text), self)
        self.root = builder.build()
        # Its size with all aliases expanded.
        self.values = builder.values
        self.characters = max(builder.characters, len(text))

    def position(self, location: Location) -> Position:
        """Returns the line and column of `location`, or else of the nearest thing around it."""
        found = (1, 1)
        value = self.root
        for step in location:
            if step in getattr(value, "positions", ()):
                found = value.positions[step]
                value = value[step]
        return found

    def has(self, location: Location) -> bool:
        return self.position(location) != self.position(location[:-1])

    def problem(self, location: Location, message: str) -> Problem:
        holder = self.borrowed.get(location[:1]) or self.borrowed.get(location[:2], self)
        return Problem(message, holder.file, *holder.position(location))

    def report(self, location: Location, message: str) -> None:
        self.problems.append(self.problem(location, message))

    def report_at(self, position: Position, message: str) -> None:
        self.problems.append(Problem(message, self.file, *position))

    def refusal(self) -> WorkflowError:
        """Returns the error to raise for all problems so far, in the order of their lines."""
        unique = dict.fromkeys(self.problems)
        return WorkflowError(*sorted(unique, key=lambda problem: (problem.line or 0, problem.column or 0)))


class _Anchored(NamedTuple):
    """A value that has an anchor, with the size that each alias of it adds."""

    value: Any
    values: int
    characters: int
    depth: int


class _Builder:
    """Builds the containers from the parser's events, so that an alias bomb is measured and not expanded."""

    def __init__(self, text: str, document: Document) -> None:
        self.text = text
        self.document = document
        self.events: Iterator[Any] = iter(yaml.parse(text, Loader=_Parser))
        self.anchors: dict[str, _Anchored] = {}
        self.values = 0
        self.characters = 0
        self.deepest = 0

    def build(self) -> Any:
        root = None
        try:
            for event in self.events:
                if isinstance(event, yaml.NodeEvent):
                    value = self.value(event, 1, "")
                    if root is not None and value is not None:
                        raise self.stop(_position(event), "a second YAML document starts here; keep one to a file")
                    if value is not None:
                        root = value
        except yaml.MarkedYAMLError as error:
            raise self.stop(*self.explain(error)) from None
        except yaml.reader.ReaderError as error:
            found = yaml.reader.Reader.NON_PRINTABLE.search(self.text)
            at = found.start() if found else 0
            line = self.text.count("\n", 0, at) + 1
            column = at - self.text.rfind("\n", 0, at)
            message = f"YAML does not allow the character U+{error.character:04X}; remove it, or escape it in quotes"
            raise self.stop((line, column), message) from None
        return root

    def stop(self, position: Position, message: str) -> WorkflowError:
        """Reports a problem that ends the parsing, and returns the error to raise."""
        self.document.report_at(position, message)
        return self.document.refusal()

    def value(self, event: Any, depth: int, key: str) -> Any:
        """Builds the value that starts at `event`. `key` is the key that it stands under, or empty."""
        if isinstance(event, yaml.AliasEvent):
            anchored = self.anchors.get(event.anchor or "")
            if anchored is None:
                message = f"*{event.anchor} names no anchor that is complete by here; quote text that starts with *"
                raise self.stop(_position(event), message)
            self.grow(event, anchored.values, anchored.characters, depth + anchored.depth)
            return anchored.value
        values_before = self.values
        characters_before = self.characters
        deepest_before = self.deepest
        self.deepest = 0
        self.grow(event, 1, len(getattr(event, "value", "")), depth)
        if event.tag and event.tag not in _STANDARD_TAGS:
            message = "YAML reads a leading ! as a tag; quote the value (in a condition, write `not`)"
            self.document.report_at(_position(event), message)
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = self.scalar(event, key)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self.sequence(depth, key)
        else:
            value = self.mapping(depth, event.flow_style)
        if event.anchor:
            self.anchors[event.anchor] = _Anchored(
                value, self.values - values_before, self.characters - characters_before, self.deepest - depth
            )
        self.deepest = max(deepest_before, self.deepest)
        return value

    def grow(self, event: Any, values: int, characters: int, depth: int) -> None:
        """Adds to the file's measured size, and raises WorkflowError past a limit."""
        self.values += values
        self.characters += characters
        self.deepest = max(self.deepest, depth)
        if self.values > limits.YAML_VALUES or self.characters > limits.YAML_CHARACTERS:
            limit = f"{limits.YAML_VALUES:,} values or {limits.in_mib(limits.YAML_CHARACTERS)} of text"
            raise self.stop(_position(event), f"with its aliases expanded, the file passes the limit of {limit}")
        if depth > limits.YAML_DEPTH:
            raise self.stop(_position(event), f"the file nests deeper than the limit of {limits.YAML_DEPTH} levels")

    def scalar(self, event: Any, key: str) -> str | None:
        if event.style or (event.tag or "").endswith(":str"):
            return str(event.value)
        comment = _COMMENT.match(self.text, event.end_mark.index)
        if comment and _may_be_meant_as_text(key, event.value, comment[0]):
            message = f"YAML would drop `{comment[1]}` as a comment; quote the value, or give a comment its own line"
            self.document.report_at(_position(event), message)
        if not event.value:
            return None
        return Unquoted(event.value)

    def events_until(self, end: type) -> Iterator[Any]:
        return takewhile(lambda event: not isinstance(event, end), self.events)

    def sequence(self, depth: int, key: str) -> YamlList:
        items = YamlList()
        starts = []
        for event in self.events_until(yaml.SequenceEndEvent):
            items.positions[len(items)] = _position(event)
            items.append(self.value(event, depth + 1, ""))
            starts.append(event)
        if key in _ARGV_KEYS:
            self.report_cut_arguments(starts, key)
        return items

    def report_cut_arguments(self, words: list[Any], key: str) -> None:
        """Reports a comma that splits what was meant as one argument, as in `[gh, --json, a,b]` or `[--tools=a,b]`.

        A command with no space after any comma is only terse.
        """
        pairs = [pair for pair in pairwise(words) if all(map(_is_unquoted, pair))]
        gaps = [self.text[first.end_mark.index : second.start_mark.index] for first, second in pairwise(words)]
        is_terse = all(gap == "," for gap in gaps)
        for first, second in pairs:
            is_joined = second.start_mark.index == first.end_mark.index + 1 and not second.value.startswith("-")
            if is_joined and (not is_terse or (key == "args" and "=" in first.value)):
                fix = "quote the whole argument, or if they are two, put a space after the comma"
                self.document.report_at(
                    _position(first), f"inside [ ], a comma ends the argument `{first.value}`; {fix}"
                )
                return

    def mapping(self, depth: int, is_in_braces: bool) -> YamlMapping:
        mapping = YamlMapping()
        merged = []
        key_of_open_text = None  # In braces, the next comma ends an unquoted value, also if it was meant as text.
        for event in self.events_until(yaml.MappingEndEvent):
            key = self.value(event, depth + 1, "")
            position = _position(event)
            if not isinstance(key, str):
                raise self.stop(position, _NEEDS_QUOTES if isinstance(key, dict) else "a key must be text")
            value = self.value(next(self.events), depth + 1, key)
            if key_of_open_text and _END_OF_ENTRY.match(self.text, event.end_mark.index):  # It has no colon.
                self.document.report_at(mapping.positions[key_of_open_text], _cut_by_comma(key_of_open_text))
                continue
            if key_of_open_text and " " in key:
                mapping.cut_off[key] = _cut_by_comma(key_of_open_text)
            if key == "<<" and isinstance(key, Unquoted):
                sources = value if isinstance(value, list) else [value]
                merged += [(source, position) for source in sources]
            elif key in mapping:
                message = f"`{key}` is given twice, first on line {mapping.positions[key][0]}; remove or rename one"
                self.document.report_at(position, message)
            else:
                mapping[str(key)] = value
                mapping.positions[str(key)] = position
            key_of_open_text = None
            if is_in_braces and isinstance(mapping.get(key), Unquoted):
                key_of_open_text = key
        if merged:
            return self.merge(mapping, merged)
        return mapping

    def merge(self, own: YamlMapping, sources: list[tuple[Any, Position]]) -> YamlMapping:
        """Applies `<<`. Merged keys come first, as in PyYAML, which matters as nodes run in the order of their keys."""
        whole = YamlMapping()
        for source, position in sources:
            if not isinstance(source, YamlMapping):
                raise self.stop(position, "`<<` takes a mapping, or a list of mappings")
            for key in source:
                if key not in whole:
                    whole[key] = source[key]
                    whole.positions[key] = source.positions[key]
        whole.update(own)
        whole.positions.update(own.positions)
        return whole

    def explain(self, error: yaml.MarkedYAMLError) -> tuple[Position, str]:
        marks = [mark for mark in (error.problem_mark, error.context_mark) if mark]
        lines = [*re.split("[\n\x85\u2028\u2029]", self.text), ""]  # YAML takes each of these for a line's end.
        line = lines[marks[0].line]
        problem = error.problem or ""
        if "end of stream" in problem or "quoted scalar" in (error.context or ""):
            fix = "close the quote; inside double quotes, write a backslash as \\\\"
            marks.reverse()
        elif "nesting depth" in problem:
            fix = f"the file nests deeper than the limit of {limits.YAML_DEPTH} levels"
        elif line.startswith("```"):
            fix = "remove the Markdown fence around the workflow"
        elif re.match(r"\s*\t", line):
            fix = "indent with spaces, not tabs"
        elif found := re.search(r"(?m)(^ *|:)\u00a0", self.text):
            number = self.text.count("\n", 0, found.start()) + 1
            fix = f"line {number} has a no-break space; replace such spaces with ordinary ones"
        elif re.search(r"(:|^\s*-|[\[,])\s*\{[{%]", line) and not re.search(r"""["'].*\{[{%]""", line):
            fix = _NEEDS_QUOTES
        elif "flow" in (error.context or "") and re.search(r"[\[{].*[\[{?]", line):
            fix = "inside { } or [ ], quote a value that holds a bracket, a brace, `?` or `: `; else check the brackets"
        elif "mapping values" in problem:
            fix = "quote text that holds `: `, or write it below a `|`; else check the indentation"
        else:
            fix = "check the indentation, brackets and quotes here and on the line above"
        return (marks[0].line + 1, marks[0].column + 1), f"invalid YAML ({problem}): {fix}"


def _is_unquoted(event: Any) -> bool:
    return isinstance(event, yaml.ScalarEvent) and not event.style


def _cut_by_comma(key: str) -> str:
    return f'inside {{ }}, a comma ends the value of `{key}`; put all of the value in quotes, as in `{key}: "a,b"`'


def _may_be_meant_as_text(key: str, value: str, comment: str) -> bool:
    """Tells whether a `#` after an unquoted value may be part of that value, as in `prompt: fix #12`."""
    not_like_a_comment = r"\s*#[^\s#]" if key in _TEXT_KEYS else r"\s*#\d"
    if re.match(not_like_a_comment, comment):
        return True
    is_mid_sentence = key in _PROSE_KEYS and comment.startswith(" #") and not value.endswith((".", "!", "?"))
    return is_mid_sentence or (key == "run" and _ends_inside_quotes(value))


def _ends_inside_quotes(script: str) -> bool:
    try:
        shlex.split(script)
    except ValueError:
        return True
    return False


def _position(event: Any) -> Position:
    return event.start_mark.line + 1, event.start_mark.column + 1
