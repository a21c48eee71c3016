"""What is printed once a run has ended: a summary on stderr, and the output or any JSON on stdout.

Nothing in the summary is wrapped or boxed, so paths can be copied. A value that is stored in a file is streamed from
there.
"""

import json
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from sandrun.durations import format_duration
from sandrun.event_values import Stored
from sandrun.masking import labels_in
from sandrun.records import files
from sandrun.records.attempts import ITEMS_IN_A_SUMMARY, ROWS_IN_A_SUMMARY, Attempt
from sandrun.records.state import RunState
from sandrun.report.terminal import STATUS_COLOURS, Verbosity, one_line, put, say
from sandrun.report.words import (
    Rows,
    blocked_rows,
    change_rows,
    describe_cause,
    describe_tally,
    describe_usage,
    first_few,
    format_error,
    kept_file_rows,
    labelled,
    way_on,
    worktree_rows,
)
from sandrun.text import as_text, json_for_ci, plural, some


def say_summary(state: RunState, verbosity: Verbosity) -> None:
    """Says how the run went, unless it is to be quiet, and then its error or the questions that it waits at."""
    attempt = state.attempts[-1]
    assert attempt.finished
    gap = ""
    if verbosity != "quiet":
        _say_overview(state, attempt)
        gap = "\n"
    error = attempt.finished.error
    if error:
        say(gap + format_error(error, way_on(state), attempt.name_of(error.node or "")))
    elif attempt.open_questions:
        from sandrun.report.questions import format_waiting

        say(gap + format_waiting(state, attempt))


def _say_overview(state: RunState, attempt: Attempt) -> None:
    tally = describe_tally(state, attempt)
    took = format_duration(attempt.seconds)
    say(f"Run {state.created.run_id} {state.status} after {took}: {tally}", STATUS_COLOURS.get(state.status))
    if attempt.items.by_key or any(attempt.items.passed_over.values()):
        from sandrun.report.tables import format_items

        say(format_items(state, attempt, ITEMS_IN_A_SUMMARY))
    show = f"sandrun show {state.created.run_id}"
    rows = [
        *first_few(_handled_failure_rows(attempt), ROWS_IN_A_SUMMARY, show, total=attempt.handled_failures),
        *first_few(blocked_rows(attempt), ROWS_IN_A_SUMMARY, show),
        *change_rows(state),
        *first_few(_worktree_rows(state), ROWS_IN_A_SUMMARY, show),
        *_usage_rows(state),
    ]
    if rows:
        say(labelled(rows))


def _handled_failure_rows(attempt: Attempt) -> Rows:
    rows: Rows = []
    for execution in attempt.executions.values():
        ended = execution.finished
        if ended and ended.error and ended.is_handled_failure:
            rows.append(("handled", f"{ended.name}, by {ended.handled}: {one_line(describe_cause(ended.error), 120)}"))
    return rows


def _worktree_rows(state: RunState) -> Rows:
    """Returns one row for all merged worktrees, and one for each other, as someone may want to go there."""
    records = state.worktrees.by_folder.values()
    rows: Rows = []
    merged = [each for each in records if each.is_merged]
    commits = sum(len(each.finished.commits) for each in merged if each.finished)
    if commits:
        targets = ", ".join(dict.fromkeys(str(each.worktree.target) for each in merged))
        rows.append(("merged", f"{plural(commits, 'commit')} into {targets}"))
    rows += kept_file_rows(records)
    rows += worktree_rows(each for each in records if each.is_kept or (each.finished and not each.is_merged))
    return rows


def _usage_rows(state: RunState) -> Rows:
    """Returns a row for each node that used tokens, unless they are many, and the total if it says more."""
    used = {node: usage for node, usage in state.usage_by_node().items() if usage.tokens}
    total = state.usage
    rows: Rows = []
    if len(used) <= ROWS_IN_A_SUMMARY:
        rows += [("usage", f"{node}: {describe_usage(usage)}") for node, usage in used.items()]
    if len(used) > 1 or any(total.unreported_calls > usage.unreported_calls for usage in used.values()):
        rows.append(("usage", f"in all: {describe_usage(total)}"))
    return rows


def put_run_output(state: RunState, folder: Path) -> None:
    """Prints text as it is, with a newline at its end, and any other value as JSON."""
    finished = state.attempts[-1].finished
    assert finished
    output = finished.output
    stored = finished.output_file
    if stored and stored.form == "json":
        _put_json_text(files.text_chunks(folder, stored))
    elif stored:
        chunks = files.text_chunks(folder, stored)
        if files.read_bytes(folder, stored, stored.size - 1) != b"\n":
            chunks = chain(chunks, ["\n"])
        put(chunks)
    elif isinstance(output, str):
        if output and not output.endswith("\n"):
            output += "\n"
        put([output])
    elif output is not None:
        _put_json_text([as_text(output)])


def warn_of_masks(printed: Any, folder: Path) -> None:
    """Say which secrets are missing from a value on stdout, so that no script takes a mask for the data."""
    in_files: list[Stored] = []
    labels = labels_in([json.dumps(printed, default=in_files.append).encode()])
    for stored in set(in_files):
        labels |= labels_in(files.byte_chunks(folder, stored))
    names = sorted(filter(None, labels))
    if names:
        fix = "if one is no secret, list its variable or input under `not_secrets`"
        say(f"warning: the output on stdout has a mask in place of {some(names)}; {fix}", "yellow")
    if "" in labels:
        say("warning: text on stdout that looks like a mask, `***[secret:`, got a second colon", "yellow")


def put_json(value: Any, folder: Path = Path()) -> None:
    """Prints one line of JSON. Values that are in files of `folder` are streamed from there."""
    _put_json_text(_json_chunks(value, folder))


def _put_json_text(chunks: Iterable[str]) -> None:
    put(map(json_for_ci, chain(chunks, ["\n"])))


def _json_chunks(value: Any, folder: Path) -> Iterator[str]:
    if isinstance(value, Stored):
        yield from files.json_chunks(folder, value)
        return
    try:
        yield json.dumps(value)
    except TypeError:  # There is a stored value somewhere inside.
        separator = "{"
        for key, item in value.items():
            yield f"{separator}{json.dumps(key)}: "
            separator = ", "
            yield from _json_chunks(item, folder)
        yield "}"
