"""Prints a run's output, or any value as JSON, on stdout. A value that is stored in a file is streamed from there."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from sandrun.events import Stored
from sandrun.masking import labels_in
from sandrun.records import files
from sandrun.records.state import RunState
from sandrun.report.terminal import put, say
from sandrun.text import as_text, json_for_ci, some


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
    labels = labels.union(*(labels_in(files.byte_chunks(folder, stored)) for stored in set(in_files)))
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
