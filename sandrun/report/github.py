"""GitHub Actions: error annotations and the step summary, made from the JSON result, which is all the harness has."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from sandrun.durations import format_duration
from sandrun.errors import ErrorInfo
from sandrun.event_values import Usage
from sandrun.execution_id import ends_in_item, fan_out_of
from sandrun.report.questions import format_questions
from sandrun.report.tables import describe_passed_over, item_table, worst_of
from sandrun.report.terminal import STDERR, inert, one_line, say, with_guesses_masked
from sandrun.report.words import describe_blocked, describe_counts, describe_items, describe_usage, format_error
from sandrun.text import plural, to_bytes

_MOST_ANNOTATIONS = 10
"""GitHub shows no more of one step."""
_MOST_ROWS = 100
_MOST_CHARACTERS = 20_000
_ANNOTATION_CHARACTERS = 4000
"""GitHub cuts a message at 4,096. This is for the whole command, with its escapes."""
_AT_A_PLACE = re.compile(r"^([^\n]+?):(\d+):(\d+): ", re.MULTILINE)
_MARKS = {"succeeded": "✅", "failed": "❌", "waiting": "⏸️"}


def report_result(result: dict[str, Any]) -> None:
    error = None
    if result["error"]:
        error = ErrorInfo(**result["error"])
    if error and result["status"] != "interrupted":
        message = with_guesses_masked(_cause_first(error))
        annotate(error.type, message, error, _name_of(error.node, result))
    file = os.environ.get("GITHUB_STEP_SUMMARY")
    if not file:
        return
    text = "\n".join(_summary(result, error))
    try:
        with open(file, "ab") as summary:
            summary.write(to_bytes(f"{text}\n\n"))
    except OSError as problem:
        say(f"warning: the step summary cannot be written: {problem.strerror}", "yellow")


def _name_of(path: str | None, result: dict[str, Any]) -> str | None:
    """Returns an execution's path with its labels. Only an item or a round has any."""
    for node in result["nodes"].values():
        if path in node.get("runs", {}):
            return str(node["runs"][path]["name"])
    return path


def _cause_first(error: ErrorInfo) -> str:
    """Puts the cause before the detail, as a list of annotations shows only their first lines."""
    headline, _, rest = error.message.partition("\n")
    if error.kind:
        headline = f"[{error.kind}] {headline}"
    if not (error.reported or error.hint):
        return "\n".join(filter(None, [headline, rest]))
    cause = [headline.removesuffix(":")]
    if error.reported:
        cause.append(f"reported: {error.reported}")
    if error.hint:
        cause.append(f"hint: {error.hint}")
    return "\n".join([*(_two_ends(line, 600) for line in cause if line), "", rest])


def annotate(kind: str, message: str, error: ErrorInfo | None = None, name: str | None = None) -> None:
    """Puts an annotation at the failing node's line, or at each line that a refusal names."""
    if error and error.source:
        file, _, line = error.source.rpartition(":")
        _command(message, file=_in_workspace(file), line=line, title=f"{name or error.node}: {kind}")
    elif kind in ("WorkflowError", "MissingProgramError") and _AT_A_PLACE.search(message):
        _, *parts = _AT_A_PLACE.split(message)  # Each problem has four parts.
        for at in range(0, len(parts), 4)[:_MOST_ANNOTATIONS]:
            file, line, column, problem = parts[at : at + 4]
            _command(problem, file=_in_workspace(file), line=line, col=column, title=kind)
    else:
        _command(message, title=kind)


def _in_workspace(file: str) -> str:
    workspace = Path(os.environ.get("GITHUB_WORKSPACE", "."))
    return os.path.relpath(Path(file).resolve(), workspace.resolve())


def _escaped(text: str, special: str) -> str:
    return re.sub(f"[{special}]", lambda match: f"%{ord(match[0]):02X}", inert(text))


def _command(message: str, **properties: str) -> None:
    """Prints an `::error` workflow command, with the message shortened until the whole line fits."""
    named = ",".join(f"{name}=" + _escaped(value, "%:,\n") for name, value in properties.items())
    message = message.strip()
    most = _ANNOTATION_CHARACTERS
    while True:
        line = f"::error {named}::" + _escaped(_two_ends(message, most), "%\n")
        # GitHub counts in UTF-16, where some characters take two.
        if len(line.encode("utf-16-le")) <= 2 * _ANNOTATION_CHARACTERS or most < 100:
            break
        most = most * 9 // 10
    # The runner reads commands on stderr too, and stdout is the workflow's own.
    STDERR.write(f"{line}\n")


def _two_ends(text: str, most: int = _MOST_CHARACTERS) -> str:
    if len(text) <= most:
        return text
    return f"{text[: most // 2]}\n[...]\n{text[-most // 2 :]}"


def _summary(result: dict[str, Any], error: ErrorInfo | None) -> Iterator[str]:
    """Yields the Markdown of the step summary.

    All text that is not sandrun's own is set as code, where GitHub reads no Markdown, HTML, link or mention.
    """
    status = result["status"]
    yield f"### {_MARKS.get(status, '⚠️')} {_code(result['workflow'] or 'sandrun')} {status}\n"
    if result["run_id"]:
        usage = Usage(**result["usage"])
        line = f"Run {_code(result['run_id'])}, attempt {result['attempt']}"
        if usage.tokens:
            line += f"; {describe_usage(usage)}"
        yield f"{line}\n"
    if result.get("tally"):
        yield f"{_code(result['tally'], _MOST_CHARACTERS)}\n"
    yield from _items(result)
    if error:
        yield _code_block(_two_ends(format_error(error, name=_name_of(error.node, result))))
    if status == "waiting":
        yield _code_block(format_questions(result["questions"], result["run_id"]))
        yield f"Once it has an answer, {_code('sandrun resume ' + result['run_id'])} goes on.\n"
    if result["blocked"]:
        yield f"The sandbox blocked {plural(len(result['blocked']), 'host')}:\n"
        yield _code_block(_two_ends("\n".join(describe_blocked(**each) for each in result["blocked"])))
    if result["nodes"]:
        yield from _node_table(result["nodes"])


def _node_table(nodes: dict[str, Any]) -> Iterator[str]:
    """Yields the table of nodes. Failed nodes get a row first, and what room is left goes to failed items."""
    listed = set(sorted(nodes, key=lambda name: nodes[name]["status"] != "failed")[:_MOST_ROWS])
    room = _MOST_ROWS - len(listed)
    yield "| Node | Status | Took | Usage |\n|---|---|---|---|"
    for name, node in nodes.items():
        if name in listed:
            yield _row(name, node)
            for item in _failed_items(node)[:room]:
                yield _row(item["name"], item)
                room -= 1
    if len(nodes) > len(listed):
        yield f"\n{len(nodes) - len(listed):,} more nodes are in the record."


def _items(result: dict[str, Any]) -> Iterator[str]:
    shown = worst_of(result["items"], _MOST_ROWS)
    if shown:
        headings, rows = item_table(shown)
        yield _table_row(heading.capitalize() for heading in headings)
        yield "|---" * len(headings) + "|"
        for row in rows:
            yield _table_row(map(_code_cell, row))
        yield ""
    if len(shown) < len(result["items"]):
        yield "More items are in the record.\n"
    for line in describe_passed_over(result["passed_over"]):
        yield f"{_code(line)}\n"


def _failed_items(node: dict[str, Any]) -> list[dict[str, Any]]:
    if "items" not in node:
        return []
    runs = node.get("runs", {})
    # Beside its items, they hold its rounds and, in another's items, the fan-out itself.
    fan_outs = set(map(fan_out_of, runs))
    items = [run for path, run in runs.items() if ends_in_item(path) and path not in fan_outs]
    return [run for run in items if run["status"] == "failed"]


def _status(node: dict[str, Any]) -> str:
    """Describes a node's status. A node inside the items of another has no one status, and gets counts instead."""
    if "items" in node:
        return f"{node['status']}; {describe_items(Counter(node['items']))}"
    if "outcomes" in node:
        return describe_counts(node["outcomes"])
    status: str = node["status"]
    if node["handled"]:
        status += f", handled by {node['handled']}"
    if node["reused"]:
        status += ", reused"
    return status


def _row(name: str, node: dict[str, Any]) -> str:
    took = ""
    if node["seconds"] and "outcomes" not in node:
        took = format_duration(node["seconds"])
    used = ""
    usage = Usage(**node["usage"])
    if usage.tokens:
        used = describe_usage(usage)
    return _table_row([_code_cell(name), _status(node), took, used])


def _table_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _code_cell(text: str) -> str:
    """Sets text as code in a table cell. A bar would end the cell even there, so a broken bar takes its place."""
    if not text:
        return ""
    return _code(text).replace("|", "¦")


def _code_block(text: str) -> str:
    text = inert(text)
    fence = "```"
    longest_inside = max(re.findall("`+", text), default="")
    if len(longest_inside) >= len(fence):
        fence = f"{longest_inside}`"
    return f"{fence}text\n{text}\n{fence}\n"


def _code(text: str, length: int = 160) -> str:
    line = one_line(text, length).replace("`", "'")
    return f"`{line}`"
