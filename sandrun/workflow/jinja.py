"""sandrun's dialect of Jinja.

It runs in Jinja's sandbox, a missing value is an error, and values are spelled as in JSON. Templates are often code, so
text that was not meant for Jinja is kept as it is, and braces that may be another language's are refused.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sized
from functools import cached_property, wraps
from itertools import groupby, pairwise, takewhile
from typing import Any

from jinja2 import StrictUndefined, Template, TemplateSyntaxError, Undefined, filters, meta, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from markupsafe import Markup

from sandrun import limits
from sandrun.text import as_text, parse_json
from sandrun.workflow.values import Escape, Namespace, is_longer_than, plain, require_digits

_ESCAPE = "<escape>"
_RESULT = "sandrun_result"
_MAPPING_METHODS = ("items", "keys", "values", "get")
_HYPHENATED = re.compile(r"\.([A-Za-z_]\w*(?:-+\w*)+)")
_MAY_BE_FOREIGN = re.compile(r"\$\{\{|\{\{[-\s]*[\d'\"]")
_NUMBER_OR_ROW = re.compile(
    r"""-?[\d.]+|\s*(?:(?:-?[\d.]+|"[^"]*"|'[^']*')\s*,\s*)++(?:-?[\d.]+|"[^"]*"|'[^']*')?\s*"""
)
_OWN_NAMES = ("nodes", "item", "index", "iteration", "run", "worktree", "loop")
"""The names that a template can read and GitHub Actions does not have."""
_AT_RISK = re.compile(r"(?<!\{)\{#|[\r\x1c]")
# Jinja takes these control characters for white space, as it does a carriage return, but leaves them as they are.
_HIDDEN = {"{#": "{\x1c#", "\r": "\x1c\x1d", "\x1c": "\x1c\x1c"}
_REVEALED = {hidden: text for text, hidden in _HIDDEN.items()}
_IS_HIDDEN = re.compile("|".join(map(re.escape, _REVEALED)))


class _MissingButCallable(StrictUndefined):
    """This is `x.items` where `x` has no such key. It is missing as a value, yet `x.items()` still works."""

    # Jinja's sandbox reads these of a callable before it calls it.
    unsafe_callable = alters_data = jinja_pass_arg = False

    def __call__(self, *arguments: Any) -> Any:
        return getattr(self._undefined_obj, str(self._undefined_name))(*arguments)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Applies `*` or `**`, but refuses a huge result before any work, even where memory cannot be limited."""
        if isinstance(left, int) and isinstance(right, int):
            if operator == "**":
                require_digits((left.bit_length() - 1) * min(right, 2**32))
            else:
                require_digits(left.bit_length() + right.bit_length() - 2)
        elif operator == "*":
            for times, repeated in ((left, right), (right, left)):
                if isinstance(times, int) and isinstance(repeated, Sized):
                    _require_length(times * len(repeated))
        return super().call_binop(context, operator, left, right)

    def getattr(self, obj: Any, attribute: str) -> Any:
        if isinstance(obj, Mapping | Undefined):
            return self.getitem(obj, attribute)
        return self._explained(super().getattr(obj, attribute), obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if isinstance(obj, Undefined):
            return _still_missing(obj)
        if not isinstance(obj, Mapping):
            return self._explained(super().getitem(obj, argument), obj, argument)
        if argument in obj:
            return obj[argument]
        if isinstance(obj, Namespace):
            hint = obj.explain_missing(str(argument))
        else:
            keys = ", ".join(map(str, list(obj)[:20]))
            hint = f"there is no key `{argument}`; the keys are: {keys or 'none'}"
        if argument in _MAPPING_METHODS:
            return _MissingButCallable(hint, obj, argument)
        return StrictUndefined(hint, obj, argument)

    def _explained(self, found: Any, obj: Any, name: Any) -> Any:
        """Returns `found`, but gives it a better hint if it is a missing key of a text, which may be unparsed JSON."""
        if isinstance(found, Undefined) and isinstance(obj, str) and not str(name).startswith("_"):
            return StrictUndefined(f"a text has no `{name}`; to read it as data, use `| fromjson` or `output_schema`")
        return found


def _still_missing(value: Undefined) -> StrictUndefined:
    """Returns the result of reading a key of a missing value, which is missing for the same reason.

    So `default` covers a chain such as `a.b.c`, wherever it breaks.
    """
    return StrictUndefined(
        value._undefined_hint, value._undefined_obj, value._undefined_name, value._undefined_exception
    )


def _require_length(length: int) -> None:
    if length > limits.LINE_BYTES:
        raise _too_long()


def _too_long() -> ValueError:
    return ValueError(f"the result passes the limit of {limits.in_mib(limits.LINE_BYTES)}")


def _text(value: Any) -> str:
    # `{{ x if y }}` with a false y is the one missing value that Jinja lets pass, as empty text.
    if type(value) is Undefined:
        return ""
    return as_text(plain(value))


@pass_context
def _interpolate(context: Context, value: Any) -> str:
    escape = context.get(_ESCAPE, None)
    if escape and not isinstance(value, Markup):
        return str(escape(_text(value)))
    return _text(value)


def _converter(convert: Callable[[Any], Any], wanted: str) -> Callable[..., Any]:
    """Makes a strict `int` or `float` filter. Jinja's own turn any text into 0."""

    def converted(value: Any, default: Any = None) -> Any:
        try:
            return convert(plain(value))
        except (TypeError, ValueError):
            if default is None:
                raise ValueError(f"{_text(value)!r} is not {wanted}") from None
            return default

    return converted


def _refusing_missing(test: Any) -> Callable[..., Any]:
    """Wraps a Jinja test, such as `is none`, so that a missing value is an error."""

    @wraps(test)
    def strict(*arguments: Any, **options: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, StrictUndefined):
                argument._fail_with_undefined_error()
        return test(*arguments, **options)

    return strict


def _join(items: Any, d: str = "", attribute: str | None = None) -> str:
    """`d` is Jinja's own name for the separator."""
    pick = filters.make_attrgetter(_ENVIRONMENT, attribute)
    return d.join(_text(pick(item)) for item in items)


def _make_environment() -> _Environment:
    # The optimiser would work constants out while a file is only being checked.
    environment = _Environment(
        undefined=StrictUndefined, keep_trailing_newline=True, finalize=_interpolate, optimized=False
    )
    environment.globals = {name: environment.globals[name] for name in ("range", "dict", "namespace")}
    environment.filters.update(
        string=_text,
        join=_join,
        int=_converter(int, "a whole number"),
        float=_converter(float, "a number"),
        fromjson=lambda text: parse_json(_text(text)),
        tojson=lambda value, indent=None: json.dumps(plain(value), ensure_ascii=False, indent=indent),
        urlencode=lambda value: Markup(filters.do_urlencode(plain(value))),
        safe=lambda value: Markup(_text(value)),
    )
    for name, test in environment.tests.items():
        if name not in ("defined", "undefined"):
            environment.tests[name] = _refusing_missing(test)
    return environment


_ENVIRONMENT = _make_environment()


class Compiled:
    """One template, parsed and checked. Its code is generated only when it is first rendered."""

    def __init__(self, source: str, comment_starts: set[int], hyphenated: frozenset[str]) -> None:
        """Raises ValueError for a template that is not well formed."""
        try:
            hidden = _hide(source, comment_starts)
            self._tree = _ENVIRONMENT.parse(_subscript_hyphenated(hidden, hyphenated))
            _refuse_foreign_braces(hidden, self._tree)
            parts = list(self._tree.find_all(nodes.Node))
            for part in parts:
                _restore(part)
            self._tree.set_lineno(1).set_environment(_ENVIRONMENT)
            names = _outer_names(self._tree, parts)
            self.reads = frozenset(chain for chain in _chains(self._tree) if chain[0] in names)
        except TemplateSyntaxError as error:
            where = f" on its line {error.lineno}" if "\n" in source.strip() else ""
            raise ValueError(f"{error.message}{where}") from None
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        for part in parts:
            _refuse_unsupported(part)

    @cached_property
    def _as_text(self) -> Template:
        return _ENVIRONMENT.from_string(self._tree)

    @cached_property
    def _as_value(self) -> Template | None:
        """The template as an assignment, if it is exactly one `{{ }}`. A YAML block's last newline is no text."""
        match self._tree.body:
            case [nodes.Output(nodes=[only] | [only, nodes.TemplateData(data="\n")])]:
                if not isinstance(only, nodes.TemplateData):
                    assign = nodes.Assign(nodes.Name(_RESULT, "store"), only, lineno=1)
                    return _ENVIRONMENT.from_string(nodes.Template([assign], lineno=1))
        return None

    def text(self, names: Mapping[str, Any], escape: Escape | None = None) -> str:
        pieces: list[str] = []
        length = 0
        context = {**names, _ESCAPE: None}
        if escape:
            context[_ESCAPE] = lambda text: escape(text, pieces)
        for piece in self._as_text.generate(context):
            pieces.append(piece)
            length += len(piece)
            _require_length(length)
        return "".join(pieces)

    def value(self, names: Mapping[str, Any]) -> Any:
        if self._as_value is None:
            return self.text(names)
        result = getattr(self._as_value.make_module(dict(names)), _RESULT)
        if type(result) is Undefined:
            return ""
        result = plain(result)
        if is_longer_than(result, limits.LINE_BYTES):
            raise _too_long()
        return result


def _hide(source: str, comment_starts: set[int]) -> str:
    """Disguises the text that Jinja would drop or change, such as `${#files[@]}` or a CRLF. `_reveal` undoes that."""

    def disguised(found: re.Match[str]) -> str:
        if found.start() in comment_starts:
            return found[0]
        return _HIDDEN[found[0]]

    return _AT_RISK.sub(disguised, source)


def _reveal(text: str) -> str:
    return _IS_HIDDEN.sub(lambda found: _REVEALED[found[0]], text)


def _outer_names(tree: nodes.Template, parts: list[nodes.Node]) -> set[str]:
    """Returns the names that a template reads and does not bind itself."""
    if any(isinstance(part, nodes.Stmt) and not isinstance(part, nodes.Output | nodes.If) for part in parts):
        return meta.find_undeclared_variables(tree)
    # Only another kind of statement can bind a name, and Jinja generates all the code to find out.
    return {part.name for part in parts if isinstance(part, nodes.Name)} - {"self", *_ENVIRONMENT.globals}


def _refuse_unsupported(part: nodes.Node) -> None:
    if isinstance(part, nodes.Filter | nodes.Test):
        known = _ENVIRONMENT.filters if isinstance(part, nodes.Filter) else _ENVIRONMENT.tests
        if part.name not in known:
            raise ValueError(f"there is no filter or test named `{part.name}`")
    if isinstance(part, nodes.Include | nodes.Extends | nodes.Import | nodes.FromImport):
        raise ValueError('only a prompt file can take in another, and only as `{% include "PATH" %}`')


def _restore(part: nodes.Node) -> None:
    """Brings back the text that was hidden from the parser, and has `~` spell values as `{{ }}` does."""
    match part:
        case nodes.TemplateData():
            part.data = _reveal(part.data)
        case nodes.Const(value=str()):
            part.value = _reveal(part.value)
        case nodes.Concat():
            part.nodes = [nodes.Filter(each, "string", [], [], None, None) for each in part.nodes]


def _refuse_foreign_braces(source: str, tree: nodes.Template) -> None:
    """Raises TemplateSyntaxError for braces that may be another language's, and that Jinja would remove.

    Examples are `${{ env.NAME }}` in a GitHub Actions job, and `{{1, 2}}` in C.
    """
    if not _MAY_BE_FOREIGN.search(source):
        return
    own = {*_OWN_NAMES, *(name.name for name in tree.find_all(nodes.Name) if name.ctx != "load")}
    text_before = ""
    tokens = _ENVIRONMENT.lex(source)
    for line, kind, text in tokens:
        if kind == "variable_begin":
            words = [word for _, _, word in takewhile(lambda token: token[1] != "variable_end", tokens)]
            inside = text.removeprefix("{{") + "".join(words)
            braced = "{{" + inside + "}}"
            reads_own = any(word in own and previous != "." for previous, word in pairwise(["", *words]))
            if text_before.endswith("$") and text == "{{" and not reads_own and "|" not in words:
                fix = "for a dollar sign and the value, write `{{ '$' }}" + braced + "`"
                raise TemplateSyntaxError(f"`${braced}` may be meant for GitHub Actions ({fix})", line)
            if _NUMBER_OR_ROW.fullmatch(inside) and source.strip() != braced:
                raise TemplateSyntaxError(f"`{braced}` would lose its braces", line)
        text_before = text if kind == "data" else ""


def _subscript_hyphenated(source: str, hyphenated: frozenset[str]) -> str:
    """Rewrites `nodes.run-tests`, which Jinja would read as a subtraction, as `nodes["run-tests"]`."""

    def as_subscript(match: re.Match[str]) -> str:
        if match[1] in hyphenated:
            return f'["{match[1]}"]'
        return match[0]

    if not any(match[1] in hyphenated for match in _HYPHENATED.finditer(source)):
        return source
    rewritten = []
    kinds_of_code = ("name", "operator", "integer", "float")
    for is_code, tokens in groupby(_ENVIRONMENT.lex(source), key=lambda token: token[1] in kinds_of_code):
        text = "".join(token[2] for token in tokens)
        if is_code:
            text = _HYPHENATED.sub(as_subscript, text)
        rewritten.append(text)
    return "".join(rewritten)


def _chains(node: nodes.Node) -> Iterator[tuple[str, ...]]:
    """Yields each name that is read, with the fixed keys that follow it."""
    keys: list[str] = []
    while True:
        if isinstance(node, nodes.Getattr):
            keys.append(node.attr)
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const):
            keys.append(str(node.arg.value))
        else:
            break
        node = node.node
    if isinstance(node, nodes.Name) and node.ctx == "load":
        yield (node.name, *reversed(keys))
    for child in node.iter_child_nodes():
        yield from _chains(child)
