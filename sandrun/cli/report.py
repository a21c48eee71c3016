"""`report`: writes the HTML page of a run to a file. `report.html.page` makes the page."""

import os
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Annotated

from typer import Option

from sandrun.cli.exits import SECRETS
from sandrun.cli.flags import RunArgument
from sandrun.cli.recorded_workflow import learn_secrets
from sandrun.cli.show import open_attempt
from sandrun.errors import UsageError
from sandrun.records.side_files import note_written
from sandrun.report.html.page import OPENING, page_html
from sandrun.report.terminal import put, put_text

OutputOption = Annotated[
    Path | None,
    Option("--output", "-o", metavar="FILE", readable=False, help="Write it here, or with - to stdout."),
]


def report(run: RunArgument, output: OutputOption = None) -> None:
    """Write a run as one HTML file that opens offline, and print its path.

    By default it goes into the run's record. It replaces an earlier report, and no other file.

    \b
    Examples:
      open "$(sandrun report last)"
      sandrun report last -o report.html
    """
    folder, state, _ = open_attempt(run, None, None)
    file = output or folder.path / "report.html"
    if str(file) != "-":
        _refuse_unless_replaceable(file)
    learn_secrets(state)
    page = page_html(state, folder.path, SECRETS)
    if str(file) == "-":
        put([page])
        note_written(folder.path, Path("/dev/stdout"))  # Which may lead to a file in the tree.
        return
    try:
        _write_whole(file.resolve(), page)
    except OSError as error:
        raise UsageError(f"{file} cannot be written: {error.strerror}; name another file with -o") from None
    if output:
        note_written(folder.path, output)
    put_text(str(file))


def _refuse_unless_replaceable(file: Path) -> None:
    """Refuses to overwrite anything but an earlier report or an empty file, such as `mktemp` makes."""
    if not file.exists():
        return
    if not file.is_file():
        raise UsageError(f"{file} is not a plain file; -o takes a file's name, or - for stdout")
    with file.open("rb") as opened:
        if opened.read(len(OPENING)) not in (b"", OPENING.encode()):
            raise UsageError(f"{file} exists and is no report of sandrun's; remove it, or name another file with -o")


def _write_whole(file: Path, text: str) -> None:
    """Replaces the file in one step, so that a failure leaves the earlier report.

    Only its owner may read it, as with the transcripts that it holds.
    """
    with NamedTemporaryFile(dir=file.parent, prefix=".report-", delete=False) as draft:
        try:
            draft.write(text.encode())
            draft.flush()
            os.replace(draft.name, file)
        except BaseException:
            os.unlink(draft.name)
            raise
