"""The targets for what another machine or an earlier run wrote: archives, their commits, and transcripts."""

import io
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

from sandrun.archive.commits import past_a_limit
from sandrun.archive.record import Rewriter, check_given, journal_digest
from sandrun.archive.zip_file import MANIFEST, open_archive
from sandrun.errors import Refusal
from sandrun.records.files import read_given
from sandrun.records.store import RunFolder
from sandrun.records.transcripts import Message, TranscriptReader
from sandrun.report.show_node import given_rows
from sandrun.resume.relocation import Relocation
from sandrun.text import to_bytes


def archive(data):
    """A zip file, or a manifest and a journal to be zipped, as checksums would stop nearly every change to those."""
    with tempfile.TemporaryDirectory() as folder, suppress(Refusal, OSError):
        (file := Path(folder, "run.zip")).write_bytes(data)
        if not data.startswith(b"PK"):
            with zipfile.ZipFile(file, "w") as zipped:
                for name, part in zip((MANIFEST, "record/events.jsonl"), data.split(b"\0", 1), strict=False):
                    zipped.writestr(name, part)
        with open_archive(file) as opened:
            (unpacked := Path(folder, "unpacked")).mkdir()
            opened.unpack(unpacked)
            about, root = opened.manifest, f"{folder}/checkout"
            run, moves = RunFolder(Path(folder, "runs", about.run_id)), {about.home: folder, about.root: root}
            Rewriter(unpacked / "record", run, root, Relocation(moves), opened.grow, None, set(), "", set()).rewrite()
            journal_digest(unpacked / "record/events.jsonl")


def bundle(data):
    with suppress(Refusal):
        past_a_limit(io.BytesIO(data), "sha1")


def transcripts(data):
    """`given.json` and `stdout.log`. A log that is read as it grows must tell what it tells when read at once."""
    given, _, log = data.partition(b"\0")
    with tempfile.TemporaryDirectory() as name, suppress(Refusal):
        folder = Path(name)
        (folder / "given.json").write_bytes(given)
        check_given(folder / "given.json")
        list(given_rows(read_given(folder, ".")))
        # The first line tells the format where `given.json` does not.
        (folder / "stdout.log").write_bytes(log[: max(len(log) // 2, log.find(b"\n") + 1 or len(log))])
        follower = TranscriptReader(folder, None, folder)
        followed = list(follower.read(has_ended=False))
        (folder / "stdout.log").write_bytes(log)
        followed += follower.read(has_ended=True)
        assert _told(followed) == _told(list(TranscriptReader(folder, None, folder).read(has_ended=True)))


def _told(entries):
    whole = [vars(entry) for entry in entries if not isinstance(entry, Message) or entry.is_whole]
    return whole, b"".join(to_bytes(entry.text) for entry in entries)
