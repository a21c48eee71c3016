"""`logs`: what nodes printed."""

from collections.abc import Iterable, Iterator

from sandrun.records.follow import LogText
from sandrun.report.inert import defusing, without_controls
from sandrun.report.terminal import put_styled


def put_logs(pieces: Iterable[LogText]) -> None:
    put_styled(defusing(_with_headings(pieces)))


def _with_headings(pieces: Iterable[LogText]) -> Iterator[str]:
    source, is_mid_line = None, False
    for piece in pieces:
        if (piece.path, piece.stream) != source:
            source = piece.path, piece.stream
            yield "\n" * is_mid_line + f"==> {piece.path} {piece.stream} <==\n"
            is_mid_line = False
        if text := without_controls(piece.text):
            yield text
            is_mid_line = not text.endswith("\n")
    yield "\n" * is_mid_line
