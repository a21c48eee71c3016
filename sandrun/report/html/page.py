"""Puts the page together, and draws its header, its timeline and its costs.

Bars are SVG, as the page's security policy allows no `style` attribute.
"""

import hashlib
import heapq
import time
from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from sandrun import __version__
from sandrun.durations import format_duration
from sandrun.event_values import Usage
from sandrun.masking import Masker
from sandrun.masking.credentials import Found
from sandrun.masking.free_text import credentials_in_text
from sandrun.records.attempts import Attempt
from sandrun.records.files import DIFF_FILE
from sandrun.records.state import RunState
from sandrun.records.tree import execution_tree
from sandrun.report.html.markup import Texts, folding, section, shown_texts, sign, tag
from sandrun.report.html.nodes import NodesHtml
from sandrun.report.html.outcome import ItemsHtml, OutcomeHtml
from sandrun.report.html.work import Work, WorkHtml, all_work
from sandrun.report.show import waits_of
from sandrun.report.words import (
    Rows,
    blocked_rows,
    change_rows,
    describe_cost,
    describe_notice,
    describe_tally,
    kept_file_rows,
    local_time,
    worktree_rows,
)
from sandrun.text import as_text, plural

OPENING = "<!doctype html>\n<!-- sandrun report -->\n"
"""How every report begins, which tells an earlier report from any other file."""

_MOST_ROWS = 50
_MOST_LEARNT_SECRETS = 1000


def page_html(state: RunState, folder: Path, masker: Masker) -> str:
    """Returns the whole page. `masker` knows the present secrets, and learns those in the diffs."""
    works = all_work(state, folder)
    # This comes first, since what is in a file is mostly also in the tool call that wrote it.
    masker.add_found(islice(_credentials_in_diffs(works), _MOST_LEARNT_SECRETS))
    texts = Texts(masker)
    bodies = WorkHtml(texts, state, folder)
    style = Path(__file__).with_name("page.css").read_text("utf-8")
    script = Path(__file__).with_name("page.js").read_text("utf-8")
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; base-uri 'none'; form-action 'none'"
    )
    nodes = items = script_element = ""
    if state.last_attempt:
        nodes = NodesHtml(texts, bodies, works).of(execution_tree(state, state.last_attempt))
        items = ItemsHtml(texts, state, works).section()
        script_element = tag("script", "", script)
    created = state.created
    name = texts.line(created.workflow)
    run_id = texts.line(created.run_id)
    return f"""{OPENING}<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{name}: {state.status} · {run_id}</title><style>{style}</style></head><body>
<header><div class="title"><h1>{name}</h1><span class="pill {state.status}">{state.status}</span></div>
<p class="dim">Run {run_id}, started {_moment(created.time)}{_ending(state)}</p>{_figures(state, works)}</header><main>
{items}
{OutcomeHtml(texts, bodies, state, works, folder).card()}
{timeline_html(texts, state, works)}
{costs_html(texts, state)}
{nodes}
{_about(texts, state, folder)}
</main><footer>Written by sandrun {__version__} at {_moment(time.time())}.</footer>
{script_element}</body></html>
"""


def _credentials_in_diffs(works: Sequence[Work]) -> Found:
    for work in works:
        if work.log:
            for text in shown_texts(work.log / DIFF_FILE, work.room // 2):
                yield from credentials_in_text(text)


def _hash(text: str) -> str:
    digest = hashlib.sha256(text.encode()).digest()
    return f"'sha256-{b64encode(digest).decode()}'"


def _moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))


def _ending(state: RunState) -> str:
    last = state.last_attempt
    if last is None or state.is_live:
        return ""
    if last.finished:
        return f", ended {_moment(last.last_heard)}"
    return f", last heard of {_moment(last.last_heard)}"


def _figures(state: RunState, works: Sequence[Work]) -> str:
    """Draws the numbers in the header. One that would be zero is left out."""
    waited = sum(wait.seconds for wait in waits_of(state))
    figures: dict[str, object] = {"Took": format_duration(state.seconds + waited)}
    if waited:
        figures["Working"] = format_duration(state.seconds)
        figures["Waiting"] = format_duration(waited)
    figures["Attempts"] = len(state.attempts)
    usage = state.usage
    figures["Cost"] = describe_cost(usage)
    if usage.tokens and usage.at_least:
        figures["Tokens"] = f"at least {usage.tokens:,}"
    elif usage.tokens:
        figures["Tokens"] = f"{usage.tokens:,}"
    # An attempt that ran only a node's check again shows the same transcript.
    once = {work.log: work for work in works}.values()
    calls = sum(work.tool_calls for work in once)
    failed = sum(work.failed_tool_calls for work in once)
    if failed:
        figures["Tool calls"] = f"{calls:,}" + tag("span", "alert", f" ({failed:,} failed)")
    elif calls:
        figures["Tool calls"] = f"{calls:,}"
    changed = {path for work in works for path in work.changed_files}
    if changed:
        figures["Files changed"] = f"{len(changed):,}"
    cells = [f"<div><dt>{name}</dt><dd>{figure}</dd></div>" for name, figure in figures.items() if figure]
    return tag("dl", "figures", *cells)


def _about(texts: Texts, state: RunState, folder: Path) -> str:
    attempt = state.last_attempt
    worktrees = state.worktrees.by_folder.values()
    groups = [change_rows(state)]
    if attempt:
        inputs: Rows = [(f"input {name}", as_text(value)) for name, value in attempt.started.inputs.items()]
        groups += [_notice_rows(attempt), blocked_rows(attempt), inputs]
    groups += [kept_file_rows(worktrees), worktree_rows(worktrees)]
    rows: Rows = []
    for group in groups:
        rows += group[:_MOST_ROWS]
        more = len(group) - _MOST_ROWS
        if more > 0:
            rows.append(("", f"and {more:,} more; see `sandrun show {state.created.run_id}`"))
    rows += [("file", state.created.file), ("directory", state.created.directory), ("record", folder)]
    return section("About the run", texts.facts(rows, folder / "events.jsonl"))


def _notice_rows(attempt: Attempt) -> Rows:
    return [(notice.level, describe_notice(notice)) for notice in attempt.notices]


_MOST_CHART_ROWS = 30
_MOST_OPEN_ATTEMPTS = 3
_BAR_HEIGHT = 12
_TALLEST_ROW = 64
_THINNEST = 0.3
"""No bar is thinner than this percentage of the chart."""


def timeline_html(texts: Texts, state: RunState, works: Sequence[Work]) -> str:
    """Draws a chart for each attempt, all to one scale. A wait between two attempts is a line of text."""
    by_attempt: dict[Attempt, list[Work]] = defaultdict(list)
    for work in works:
        by_attempt[work.attempt].append(work)
    longest = max((attempt.seconds for attempt in state.attempts), default=0) or 1
    waits = {wait.after: wait for wait in waits_of(state)}
    parts = []
    for attempt in state.attempts:
        body = _chart(texts, by_attempt[attempt], longest)
        if len(state.attempts) > 1:
            body += tag("p", "dim", texts.line(describe_tally(state, attempt), 500))
        is_open = attempt in state.attempts[-_MOST_OPEN_ATTEMPTS:]
        parts.append(folding("attempt", _attempt_summary(texts, state, attempt), body, is_open=is_open))
        if attempt in waits:
            parts.append(tag("p", "wait", f"Waited {texts.line(str(waits[attempt]), 500)}"))
    return section("Timeline", *parts)


def _attempt_summary(texts: Texts, state: RunState, attempt: Attempt) -> str:
    status = state.status_of(attempt)
    ending: str = status
    if attempt.error and attempt.error.node:
        ending += f" at {attempt.name_of(attempt.error.node)}: {attempt.error.type}"
    return (
        f"{sign(status)}<b>Attempt {attempt.number}</b>"
        f'<span class="brief">{texts.line(ending)} · began {local_time(attempt.started.time)}</span>'
        f'<span class="number">{format_duration(attempt.seconds)}</span>'
    )


def _span(work: Work) -> tuple[float, float]:
    """Returns when the work began and ended, in seconds from the attempt's start."""
    ended_at = work.attempt.last_heard
    if work.record.finished:
        ended_at = work.record.finished.time
    end = ended_at - work.attempt.started.time
    return max(0, end - work.seconds), end


def _chart(texts: Texts, works: list[Work], scale: float) -> str:
    """Draws a row for each node of the file; of very many, for those that failed and the slowest."""
    around = {work.record.parent for work in works}
    by_node: dict[str, list[Work]] = defaultdict(list)
    for work in works:
        by_node[work.record.node].append(work)
    rows = {}
    seconds = {}
    ranks = {}
    for node, own in by_node.items():
        loops = {work.record.parent for work in own}
        keys = {work.record.key for work in own}
        rows[node] = [work for work in own if work.record.key not in loops]
        # A loop's own time, as its items may have run side by side.
        seconds[node] = sum(work.seconds for work in own if work.record.parent not in keys)
        has_failed = any(work.status == "failed" for work in rows[node])
        ranks[node] = (has_failed, seconds[node])
    chosen = set(heapq.nlargest(_MOST_CHART_ROWS, rows, key=ranks.__getitem__))
    cells = []
    for node in rows:
        if node not in chosen:
            continue
        count = ""
        if len(rows[node]) > 1:
            count = tag("span", "dim", f" &times;{len(rows[node]):,}")
        cells.append(f'<div title="{texts.line(node)}">{texts.line(node)}{count}</div>')
        cells += [_bars(texts, rows[node], around, scale), tag("div", "number", format_duration(seconds[node]))]
    more = len(rows) - len(chosen)
    chart = tag("div", "chart", *cells)
    if more:
        chart += tag("p", "dim", f"and {plural(more, 'quicker node')}")
    return chart


def _in_lanes(works: list[Work]) -> Iterator[tuple[int, Work]]:
    """Yields each piece of work with its lane. Those that ran at the same time get different lanes."""
    busy: list[tuple[float, int]] = []
    for work in sorted(works, key=_span):
        start, end = _span(work)
        lane = len(busy)
        if busy and busy[0][0] <= start + 0.001:  # A lane is free again. Times are rounded to milliseconds.
            _, lane = heapq.heappop(busy)
        heapq.heappush(busy, (end, lane))
        yield lane, work


def _bars(texts: Texts, works: list[Work], around: set[str | None], scale: float) -> str:
    """Draws one row of the chart. `around` has the keys of work with other work inside, and `scale` is in seconds."""
    placed = list(_in_lanes(works))
    lanes = 1 + max(lane for lane, _ in placed)
    height = min(_TALLEST_ROW, _BAR_HEIGHT + 6 * (lanes - 1))
    step = height / lanes
    tall = step
    if lanes > 1 and step > 3:  # There is room for a gap between the lanes.
        tall -= 1
    bars = []
    for lane, work in sorted(placed, key=lambda each: each[1].status != "succeeded"):  # Failures are drawn on top.
        start, end = _span(work)
        left = min(100 * start / scale, 100 - _THINNEST)
        width = max(min(100 * end / scale, 100) - left, _THINNEST)
        classes = work.status
        if work.record.key in around:
            classes += " around"
        title = f"{texts.line(work.record.name)}: {work.status}, {format_duration(end - start)}"
        bars.append(
            f'<a href="#{work.anchor}" tabindex="-1"><rect class="{classes}" x="{left:.2f}%" y="{lane * step:.1f}"'
            f' width="{width:.2f}%" height="{max(tall, 1):.1f}" rx="2"><title>{title}</title></rect></a>'
        )
    return f'<svg height="{height}">{"".join(bars)}</svg>'


def costs_html(texts: Texts, state: RunState) -> str:
    """Lists the cost of each node over all attempts, the dearest first."""
    calls: Counter[str] = Counter()
    for attempt in state.attempts:
        for path, call in attempt.usage.items():
            calls[call.node] += len(attempt.executions[path].starts) or 1
    used = [(node, usage) for node, usage in state.usage_by_node().items() if describe_cost(usage)]
    if not used:
        return ""
    used.sort(key=lambda each: (each[1].known_usd, each[1].tokens), reverse=True)
    dearest = used[0][1].known_usd

    def row(name: str, count: int, usage: Usage, has_bar: bool = False) -> str:
        bar = ""
        if has_bar and usage.known_usd:
            share = 100 * usage.known_usd / dearest
            bar = f'<svg height="8"><rect width="{share:.1f}%" height="8" rx="2"></rect></svg>'
        tokens = "".join(f'<td class="number wide">{each:,}</td>' for each in (usage.input_tokens, usage.output_tokens))
        return (
            f'<tr><td>{texts.line(name)}</td><td class="share">{bar}</td><td class="number">{count:,}</td>'
            f'{tokens}<td class="number">{describe_cost(usage)}</td></tr>'
        )

    rows = [row(node, calls[node], usage, has_bar=True) for node, usage in used[:_MOST_CHART_ROWS]]
    rest = used[_MOST_CHART_ROWS:]
    if rest:
        in_all = sum((usage for _, usage in rest), Usage())
        rows.append(row(plural(len(rest), "more node"), sum(calls[node] for node, _ in rest), in_all))
    heading = (
        '<tr><th>Node</th><th class="share"></th><th class="number">Calls</th><th class="number wide">Tokens in</th>'
        '<th class="number wide">Tokens out</th><th class="number">Cost</th></tr>'
    )
    if len(used) > 1:
        rows.append(tag("tfoot", "", row("In all", calls.total(), state.usage)))
    return section("Cost by node", tag("table", "", tag("thead", "", heading), *rows))
