"""Puts the page together."""

import hashlib
import time
from base64 import b64encode
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from sandrun import __version__
from sandrun.durations import format_duration
from sandrun.masking import Masker
from sandrun.masking.free_text import credentials_in_text
from sandrun.records.files import DIFF_FILE
from sandrun.records.state import RunState
from sandrun.records.tree import execution_tree
from sandrun.report.html.charts import costs_html, timeline_html
from sandrun.report.html.diffs import shown_texts
from sandrun.report.html.items import ItemsHtml
from sandrun.report.html.markup import Texts, section, tag
from sandrun.report.html.nodes import NodesHtml
from sandrun.report.html.outcome import OutcomeHtml
from sandrun.report.html.work import Work, WorkHtml, all_work
from sandrun.report.waits import waits_of
from sandrun.report.words import blocked_rows, change_rows, describe_cost, kept_file_rows, worktree_rows
from sandrun.text import as_text

OPENING = "<!doctype html>\n<!-- sandrun report -->\n"
"""By this an earlier report is told from another file."""

_MOST_ROWS = 50
_MOST_LEARNT_SECRETS = 1000


def page_html(state: RunState, folder: Path, masker: Masker) -> str:
    """`masker` knows the present secrets, and learns those in the diffs."""
    texts, works = Texts(masker), all_work(state, folder)
    # Before all else, since what is in a file is mostly also in the tool call that wrote it.
    diffs = (text for work in works if work.log for text in shown_texts(work.log / DIFF_FILE, work.room // 2))
    masker.add_found(islice((found for diff in diffs for found in credentials_in_text(diff)), _MOST_LEARNT_SECRETS))
    bodies, created = WorkHtml(texts, state, folder), state.created
    tree = execution_tree(state, state.attempts[-1]) if state.attempts else None
    nodes = NodesHtml(texts, bodies, works).of(tree) if tree else ""
    style, script = (Path(__file__).with_name(name).read_text("utf-8") for name in ("page.css", "page.js"))
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; base-uri 'none'; form-action 'none'"
    )
    name, run_id = texts.line(created.workflow), texts.line(created.run_id)
    return f"""{OPENING}<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{name}: {state.status} · {run_id}</title><style>{style}</style></head><body>
<header><div class="title"><h1>{name}</h1><span class="pill {state.status}">{state.status}</span></div>
<p class="dim">Run {run_id}, started {_moment(created.time)}{_ending(state)}</p>{_figures(state, works)}</header><main>
{ItemsHtml(texts, state, works).section() if tree else ""}
{OutcomeHtml(texts, bodies, state, works, folder).card()}
{timeline_html(texts, state, works)}
{costs_html(texts, state)}
{nodes}
{_about(texts, state, folder)}
</main><footer>Written by sandrun {__version__} at {_moment(time.time())}.</footer>
{tag("script", "", script) if tree else ""}</body></html>
"""


def _hash(text: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))


def _ending(state: RunState) -> str:
    if not state.attempts or state.is_live:
        return ""
    last = state.attempts[-1]
    return f", {'ended' if last.finished else 'last heard of'} {_moment(last.last_heard)}"


def _figures(state: RunState, works: Sequence[Work]) -> str:
    usage = state.usage
    # An attempt that ran only a node's check again shows the same transcript.
    once = {work.log: work for work in works}.values()
    calls, failed = sum(work.tool_calls for work in once), sum(work.failed_tool_calls for work in once)
    changed = len({path for work in works for path in work.changed_files})
    waited = sum(wait.seconds for wait in waits_of(state))
    figures = {
        "Took": format_duration(state.seconds + waited),
        "Working": waited and format_duration(state.seconds),
        "Waiting": waited and format_duration(waited),
        "Attempts": len(state.attempts),
        "Cost": describe_cost(usage),
        "Tokens": usage.tokens and f"{'at least ' * usage.at_least}{usage.tokens:,}",
        "Tool calls": calls and f"{calls:,}" + tag("span", "alert", f" ({failed:,} failed)" * bool(failed)),
        "Files changed": changed and f"{changed:,}",
    }
    return tag(
        "dl", "figures", *(f"<div><dt>{name}</dt><dd>{each}</dd></div>" for name, each in figures.items() if each)
    )


def _about(texts: Texts, state: RunState, folder: Path) -> str:
    worktrees = state.worktrees.by_folder.values()
    latest = state.attempts[-1:]
    inputs = [(f"input {name}", as_text(value)) for each in latest for name, value in each.started.inputs.items()]
    notices: list[tuple[str, object]] = [
        (notice.level, f"{notice.name}: {notice.message}" if notice.path else notice.message)
        for attempt in latest
        for notice in attempt.notices
    ]
    blocked = [row for attempt in latest for row in blocked_rows(attempt)]
    rows: list[tuple[str, object]] = []
    for kind in (change_rows(state), notices, blocked, inputs, kept_file_rows(worktrees), worktree_rows(worktrees)):
        rows += kind[:_MOST_ROWS]
        if more := len(kind[_MOST_ROWS:]):
            rows.append(("", f"and {more:,} more; see `sandrun show {state.created.run_id}`"))
    rows += [("file", state.created.file), ("directory", state.created.directory), ("record", folder)]
    return section("About the run", texts.facts(rows, folder / "events.jsonl"))
