"""`logs`: what nodes printed."""

from collections.abc import Iterable, Iterator

from sandrun.records.follow import LogText
from sandrun.report.terminal import inert, put_styled


def put_logs(pieces: Iterable[LogText]) -> None:
    put_styled(_with_headings(pieces))


def _with_headings(pieces: Iterable[LogText]) -> Iterator[str]:
    source, line_end = None, ""
    for piece in pieces:
        if (piece.path, piece.stream) != source:
            source = piece.path, piece.stream
            yield "\n" * bool(line_end) + f"==> {piece.path} {piece.stream} <==\n"
            line_end = ""
        # A CI command may be split between two pieces, so each is checked behind the end of the one before.
        text = inert(line_end + piece.text)
        yield text[len(inert(line_end)) :]
        line_end = text.rpartition("\n")[2][-16:]
    yield "\n" * bool(line_end)
