"""Keeps a run to an export or an import alone."""

from contextlib import AsyncExitStack

from sandrun.errors import RecordAccessError
from sandrun.records.stop_requests import is_attended
from sandrun.records.store import Claim, RunFolder


def claim_idle_run(folder: RunFolder, held: AsyncExitStack) -> Claim:
    """Not one that `retry` or `wait` is about to resume: that attempt would be refused, which ends the loop."""
    if is_attended(folder) or not (claim := held.enter_context(Claim(folder))).acquire():
        fix = "wait for it to end, or `sandrun stop` it"
        raise RecordAccessError(f"run {folder.id} is still running here, or is about to make another attempt; {fix}")
    return claim
