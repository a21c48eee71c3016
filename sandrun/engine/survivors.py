"""Makes sure that no process of a run's earlier attempts is left, before anything touches its files."""

import os
from contextlib import suppress
from typing import TYPE_CHECKING

from sandrun.errors import RecordAccessError, ResumeError, SandboxError
from sandrun.process.marks import end_marked, marked, marks_of_run
from sandrun.process.spawn import Spawner
from sandrun.records.store import Claim, RunFolder

if TYPE_CHECKING:
    import psutil

_ARTIFACTS = "SANDRUN_ARTIFACTS"


def guard_processes(claim: Claim, spawner: Spawner) -> None:
    """Waits for the last attempt's guardian. From then on, the spawner's commands count as this run's."""
    marks = _marks(claim.folder)
    try:
        spawner.hold(claim.await_earlier_processes(), marks)
    except RecordAccessError:
        _refuse_beside(marked(marks), claim.folder)
        raise


async def end_survivors(folder: RunFolder, has_crashed: bool) -> None:
    """Ends the processes that outlived the guardian and its keepers.

    It refuses if one cannot be ended, or if after a crash a process has the run's variable but no mark.
    """
    if has_crashed:
        await _remove_containers(folder)
    marks = _marks(folder)
    found = marked(marks)
    # Started from inside a survivor, such as a shell that a node left, we would end ourselves.
    if found and os.getpid() not in found:
        found = await end_marked(marks)
    if has_crashed and not found:
        found = _with_variables_of(folder)
    _refuse_beside(found, folder)


async def _remove_containers(folder: RunFolder) -> None:
    from sandrun.sandbox.containers.ownership import remove_containers_of

    try:
        await remove_containers_of(folder.id, folder.home)
    except SandboxError as error:
        raise ResumeError(f"containers of run {folder.id} may still be running: {error}") from None


def is_inside_run(folder: RunFolder) -> bool:
    """Tells whether one of the run's nodes started this process.

    Its ancestors are looked at too, as a run inside a node has marks of its own.
    """
    import psutil

    of_run = marked(_marks(folder))
    ours = psutil.Process()
    for process in (ours, *ours.parents()):
        with suppress(psutil.Error, OSError):
            # Anyone may set the variable, so it decides only where there are no marks.
            if process.pid in of_run or (not psutil.LINUX and _has_variables_of(process, folder)):
                return True
    return False


def _has_variables_of(process: "psutil.Process", folder: RunFolder) -> bool:
    return process.environ().get(_ARTIFACTS) == str(folder.artifacts)


def _marks(folder: RunFolder) -> range:
    return marks_of_run(bytes(folder.path))


def _with_variables_of(folder: RunFolder) -> list[int]:
    """Finds the run's processes that have no mark, as on macOS. Anyone may set a variable, so it is no proof."""
    import psutil

    if _has_variables_of(psutil.Process(), folder):
        return []  # This process has the variable too, so that cannot tell the run's processes from ours.
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if _has_variables_of(process, folder):
                found.append(process.pid)
    return found


def _refuse_beside(pids: list[int], folder: RunFolder) -> None:
    """Refuses to go on while any of these processes is running."""
    if pids:
        listed = " ".join(map(str, pids))
        raise ResumeError(f"processes of run {folder.id} are still running: {listed}; end them, then try again")
