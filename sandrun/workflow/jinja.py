"""Jinja as sandrun speaks it: sandboxed, strict about missing values, and JSON-minded."""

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
from sandrun.workflow.literal_text import hide, reveal
from sandrun.workflow.values import Escape, Namespace, plain, require_digits, weighs_more

_ESCAPE, _RESULT = "<escape>", "sandrun_result"
_MAPPING_METHODS = ("items", "keys", "values", "get")
_HYPHENATED = re.compile(r"\.([A-Za-z_]\w*(?:-+\w*)+)")
_MAY_BE_FOREIGN = re.compile(r"\$\{\{|\{\{[-\s]*[\d'\"]")
_NUMBER_OR_ROW = re.compile(
    r"""-?[\d.]+|\s*(?:(?:-?[\d.]+|"[^"]*"|'[^']*')\s*,\s*)++(?:-?[\d.]+|"[^"]*"|'[^']*')?\s*"""
)
_OWN_NAMES = ("nodes", "item", "index", "iteration", "run", "worktree", "loop")
"""Those that GitHub Actions does not have as well."""


class _MissingButCallable(StrictUndefined):
    """`x.items` where `x` has no such key: missing as a value, yet `x.items()` still works."""

    # What the sandbox asks of a callable before it calls it.
    unsafe_callable = alters_data = jinja_pass_arg = False

    def __call__(self, *arguments: Any) -> Any:
        return getattr(self._undefined_obj, str(self._undefined_name))(*arguments)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """The usual ways to a huge value are refused before any work, and also where memory cannot be limited."""
        if isinstance(left, int) and isinstance(right, int):
            size = abs(left).bit_length()
            require_digits((size - 1) * min(right, 2**32) if operator == "**" else size + right.bit_length() - 2)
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
            hint = f"there is no key `{argument}`; the keys are: {', '.join(map(str, list(obj)[:20])) or 'none'}"
        return (_MissingButCallable if argument in _MAPPING_METHODS else StrictUndefined)(hint, obj, argument)

    def _explained(self, found: Any, obj: Any, name: Any) -> Any:
        if isinstance(found, Undefined) and isinstance(obj, str) and not str(name).startswith("_"):
            return StrictUndefined(f"a text has no `{name}`; to read it as data, use `| fromjson` or `output_schema`")
        return found


def _still_missing(value: Undefined) -> StrictUndefined:
    """Any key of a missing value is missing for the same reason. So `default` covers a chain, wherever it breaks."""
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
    return "" if type(value) is Undefined else as_text(plain(value))


@pass_context
def _interpolate(context: Context, value: Any) -> str:
    escape = context.get(_ESCAPE, None)
    return escape(_text(value)) if escape and not isinstance(value, Markup) else _text(value)


def _converter(convert: Callable[[Any], Any], wanted: str) -> Callable[..., Any]:
    """Jinja's own `int` and `float` turn any text into 0."""

    def converted(value: Any, default: Any = None) -> Any:
        try:
            return convert(plain(value))
        except (TypeError, ValueError):
            if default is None:
                raise ValueError(f"{_text(value)!r} is not {wanted}") from None
            return default

    return converted


def _refusing_missing(test: Any) -> Callable[..., Any]:
    @wraps(test)
    def strict(*arguments: Any, **options: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, StrictUndefined):
                argument._fail_with_undefined_error()
        return test(*arguments, **options)

    return strict


def _join(items: Any, separator: str = "", attribute: str | None = None) -> str:
    pick = filters.make_attrgetter(_ENVIRONMENT, attribute)
    return separator.join(_text(pick(item)) for item in items)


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
    def __init__(self, source: str, hyphenated: frozenset[str]) -> None:
        """Raises ValueError for a template that is not well formed."""
        try:
            hidden = hide(source)
            self._tree = _ENVIRONMENT.parse(_subscript_hyphenated(hidden, hyphenated))
            _refuse_foreign_braces(hidden, self._tree)
            parts = list(self._tree.find_all(nodes.Node))
            for part in parts:
                _restore(part)
            self._tree.set_lineno(1).set_environment(_ENVIRONMENT)
            if any(isinstance(part, nodes.Stmt) and not isinstance(part, nodes.Output | nodes.If) for part in parts):
                names = meta.find_undeclared_variables(self._tree)
            else:  # Only another statement can bind a name, and Jinja generates all the code to find out.
                names = {part.name for part in parts if isinstance(part, nodes.Name)} - {"self", *_ENVIRONMENT.globals}
            self.reads = frozenset(chain for chain in _chains(self._tree) if chain[0] in names)
        except TemplateSyntaxError as error:
            where = f" on its line {error.lineno}" if "\n" in source.strip() else ""
            raise ValueError(f"{error.message}{where}") from None
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        for part in parts:
            known = _ENVIRONMENT.filters if isinstance(part, nodes.Filter) else _ENVIRONMENT.tests
            if isinstance(part, nodes.Filter | nodes.Test) and part.name not in known:
                raise ValueError(f"there is no filter or test named `{part.name}`")
            if isinstance(part, nodes.Include | nodes.Extends | nodes.Import | nodes.FromImport):
                raise ValueError('only a prompt file can take in another, and only as `{% include "PATH" %}`')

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
        in_place = (lambda text: escape(text, pieces)) if escape else None
        for piece in self._as_text.generate({**names, _ESCAPE: in_place}):
            pieces.append(piece)
            length += len(piece)
            _require_length(length)
        return "".join(pieces)

    def value(self, names: Mapping[str, Any]) -> Any:
        if self._as_value is None:
            return self.text(names)
        result = getattr(self._as_value.make_module(dict(names)), _RESULT)
        result = "" if type(result) is Undefined else plain(result)
        if weighs_more(result, limits.LINE_BYTES):
            raise _too_long()
        return result


def _restore(part: nodes.Node) -> None:
    """Brings back the text that was hidden from the parser, and has `~` spell values as `{{ }}` does."""
    match part:
        case nodes.TemplateData():
            part.data = reveal(part.data)
        case nodes.Const(value=str()):
            part.value = reveal(part.value)
        case nodes.Concat():
            part.nodes = [nodes.Filter(each, "string", [], [], None, None) for each in part.nodes]


def _refuse_foreign_braces(source: str, tree: nodes.Template) -> None:
    """Some code is valid Jinja too, and would lose its braces: `${{ env.NAME }}` in an Actions job, `{{1, 2}}` in C."""
    if not _MAY_BE_FOREIGN.search(source):
        return
    own = {*_OWN_NAMES, *(name.name for name in tree.find_all(nodes.Name) if name.ctx != "load")}
    before = ""
    tokens = _ENVIRONMENT.lex(source)
    for line, kind, opening in tokens:
        if kind == "variable_begin":
            words = [text for _, _, text in takewhile(lambda token: token[1] != "variable_end", tokens)]
            inside = opening[2:] + "".join(words)
            reads_own = any(word in own and previous != "." for previous, word in pairwise(["", *words]))
            if before.endswith("$") and opening == "{{" and not reads_own and "|" not in words:
                fix = f"for a dollar sign and the value, write `{{{{ '$' }}}}{{{{{inside}}}}}`"
                raise TemplateSyntaxError(f"`${{{{{inside}}}}}` may be meant for GitHub Actions ({fix})", line)
            if _NUMBER_OR_ROW.fullmatch(inside) and source.strip() != f"{{{{{inside}}}}}":
                raise TemplateSyntaxError(f"`{{{{{inside}}}}}` would lose its braces", line)
        before = opening if kind == "data" else ""


def _subscript_hyphenated(source: str, hyphenated: frozenset[str]) -> str:
    """Rewrite `nodes.run-tests` as `nodes["run-tests"]`, which Jinja would read as a subtraction."""
    if not any(match[1] in hyphenated for match in _HYPHENATED.finditer(source)):
        return source
    rewritten = []
    is_code = ("name", "operator", "integer", "float")
    for code, tokens in groupby(_ENVIRONMENT.lex(source), key=lambda token: token[1] in is_code):
        text = "".join(token[2] for token in tokens)
        if code:
            text = _HYPHENATED.sub(lambda match: f'["{match[1]}"]' if match[1] in hyphenated else match[0], text)
        rewritten.append(text)
    return "".join(rewritten)


def _chains(node: nodes.Node) -> Iterator[tuple[str, ...]]:
    """Each name read, with the fixed keys that follow it: `nodes.plan.output` is three."""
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
