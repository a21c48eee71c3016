"""A workflow's inputs: from `-i` flags, an earlier attempt and the defaults to typed values."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from sandrun import limits
from sandrun.errors import InputError, TemplateError
from sandrun.text import as_text, parse_json, read_text_file, suggest
from sandrun.workflow.document import as_data
from sandrun.workflow.options import Input
from sandrun.workflow.templates import Renderer, is_template, strings_in

STDIN = Path("-")
"""Stands for stdin among the files of `read_assignments`, which are otherwise absolute."""

_LONGEST_VALUE_SHOWN = 200
_TYPES: dict[str, tuple[Any, str]] = {
    "integer": (int, "a whole number"),
    "number": (int | FiniteFloat, "a number"),
    "boolean": (bool, "true or false"),
}


def convert_declaration(declared: Input) -> None:
    """Gives the default and the choices the input's type. Raises ValueError."""
    if declared.choices:
        declared.choices = [_typed(choice, declared) for choice in declared.choices]
    if not declared.required:
        declared.default = _typed(declared.default, declared)
        if declared.default is not None:
            _check_choice(declared.default, declared)


def _typed(written: Any, declared: Input) -> Any:
    """Converts a value that is written in a workflow file to the input's type. Raises ValueError."""
    if declared.type == "json" or written is None:
        return as_data(written)
    if not isinstance(written, str):
        raise ValueError("a list or mapping needs `type: json`")
    if written in ("null", "~") and as_data(written) is None:  # In quotes, it is text.
        return None
    return _parse(written, declared)


def convert_argument(written: Any, declared: Input) -> Any:
    """Gives a value of `with` its input's type, and checks it unless it holds a template. Raises ValueError."""
    if isinstance(written, str) and is_template(written):
        return written
    value = _typed(written, declared)
    if any(is_template(text) for _, text in strings_in(value)):
        return value
    return _as_input(value, declared)


def inputs_from(arguments: Mapping[str, Any], declared: Mapping[str, Input], render: Renderer) -> dict[str, Any]:
    """Renders the inputs of a used file from its node's `with`. Raises TemplateError."""
    inputs = {}
    for name, each in declared.items():
        if name not in arguments:
            inputs[name] = each.default
            continue
        try:
            inputs[name] = _as_input(render.value(arguments[name], f"with.{name}"), each)
        except ValueError as error:
            raise TemplateError(f"in `with.{name}`: {error}") from None
    return inputs


def _as_input(value: Any, declared: Input) -> Any:
    """Converts a rendered value of `with` to the input's type, and checks it against the choices."""
    if value is None and declared.default is None and not declared.required:
        return None
    if declared.type != "json":
        if value is None:
            raise ValueError("it has no value")
        value = _parse(as_text(value), declared)
    return _check_choice(value, declared)


def read_assignments(assignments: list[str]) -> dict[str, str | Path]:
    """Parses `NAME=VALUE` flags. A value that is to be read from a file becomes that file's absolute path."""
    given: dict[str, str | Path] = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals:
            # The word is not shown: it may be a secret that has lost its name.
            raise InputError("-i takes NAME=VALUE, or NAME=@path to read a file")
        if name in given:
            raise InputError(f"the input `{name}` is given twice")
        if value == "@-":
            if STDIN in given.values():
                raise InputError(f"stdin can fill only one input; give `{name}` as {name}=@path")
            given[name] = STDIN
        elif value.startswith("@") and not value.startswith("@@"):
            given[name] = Path(os.path.expanduser(value[1:])).absolute()
        else:
            given[name] = value.removeprefix("@")
    return given


def resolve_inputs(
    declared: Mapping[str, Input], given: Mapping[str, str | Path], earlier: Mapping[str, Any]
) -> dict[str, Any]:
    """Takes each input from a flag, or else from an `earlier` attempt, or else its default. Raises InputError."""
    problems = [f"there is no input `{name}`; {suggest(name, declared)}" for name in given if name not in declared]
    values = {}
    for name, each in declared.items():
        try:
            if name in given:
                values[name] = _check_choice(_parse(_text_of(given[name], each), each), each)
            elif name in earlier:
                values[name] = earlier[name]
            elif each.required:
                problems.append(f"the input `{name}`{described(each)} is missing; pass -i {name}=VALUE")
            else:
                values[name] = each.default
        except ValueError as error:
            problems.append(f"the input `{name}`: {error}")
    if problems:
        raise InputError(*problems)
    return values


def described(declared: Input) -> str:
    """Returns the input's description, to follow its name in a message."""
    if not declared.description:
        return ""
    return f" ({declared.description.strip()})"


def _text_of(given: str | Path, declared: Input) -> str:
    if isinstance(given, str):
        try:
            return given.encode(errors="surrogateescape").decode()
        except UnicodeError:
            raise ValueError("its value is not UTF-8 text") from None
    text = read_stdin() if given == STDIN else _read_file(given, declared)
    if not declared.secret:
        return text
    if not text.strip():
        raise ValueError("stdin is empty" if given == STDIN else "its file is empty")
    return text.rstrip("\r\n")


def read_stdin() -> str:
    try:
        return read_text_file(0, limits.VALUE_BYTES)
    except ValueError as error:
        raise ValueError(f"stdin {error}") from None


def _read_file(path: Path, declared: Input) -> str:
    try:
        return read_text_file(path, limits.VALUE_BYTES)
    except ValueError as error:
        file = "its file" if declared.secret else str(path)
        raise ValueError(f"{file} {error} (for a value that starts with @, write @@)") from None


def _parse(text: str, declared: Input) -> Any:
    if declared.type == "string":
        return str(text)
    if declared.type == "json":
        try:
            return parse_json(text)
        except ValueError as error:
            raise ValueError(f"its value is not JSON: {error}") from None
    wanted, words = _TYPES[declared.type]
    try:
        return TypeAdapter(wanted).validate_python(text.strip())
    except ValidationError:
        raise ValueError(f"{_shown(text, declared)} is not {words}") from None


def _check_choice(value: Any, declared: Input) -> Any:
    # To Python, true is equal to 1.
    of_its_kind = [each for each in declared.choices or () if isinstance(each, bool) == isinstance(value, bool)]
    if declared.choices and value not in of_its_kind:
        choices = "its choices" if declared.secret else ", ".join(map(as_text, declared.choices))
        raise ValueError(f"{_shown(value, declared)} is not one of {choices}")
    return value


def _shown(value: Any, declared: Input) -> str:
    if declared.secret or len(as_text(value)) > _LONGEST_VALUE_SHOWN:
        return "its value"
    return repr(value)
