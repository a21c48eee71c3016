"""Finds the agent call that a name means, and reads what it was given."""

import re
from pathlib import Path

from sandrun.errors import RecordAccessError, UsageError
from sandrun.light_dataclasses import keyword_dataclass
from sandrun.providers.registry import CLIS
from sandrun.records.files import read_given
from sandrun.records.imports import read_import_note
from sandrun.records.state import ExecutionRecord, RunState
from sandrun.records.store import RunFolder
from sandrun.text import some, suggest


@keyword_dataclass
class RecordedCall:
    """Its texts are masked, as in the record."""

    node: str
    path: str
    agent: str
    session_id: str
    folder: Path
    """Of its logs."""
    argv: list[str]
    cwd: str
    env: dict[str, str]
    is_sandboxed: bool


def find_execution(state: RunState, name: str) -> ExecutionRecord:
    """From the latest attempt that got to it. A loop will do for the call inside it, if that is the only one."""
    has_run = False
    for attempt in reversed(state.attempts):
        inside = [each for each in attempt.executions.values() if _is_within(each.path, name)]
        if calls := [each for each in inside if _is_call(each)]:
            calls = [each for each in calls if each.path == name] or calls
            if len(calls) > 1:
                raise UsageError(f"`{name}` ran more than once; name one of {some([each.path for each in calls])}")
            return calls[0]
        has_run |= any(each.started for each in inside)
    known = dict.fromkeys(each for attempt in state.attempts for each in (*attempt.started.nodes, *attempt.executions))
    if name not in known:
        raise UsageError(f"run {state.created.run_id} has no node `{name}`; {suggest(name, known)}")
    executions = (each for attempt in state.attempts for each in attempt.executions.values())
    paths = list(dict.fromkeys(each.path for each in executions if each.session_id and _is_call(each)))
    others = f"these have a session: {some(paths)}" if paths else "no node of this run has a session"
    raise UsageError(f"`{name}` {'is no agent' if has_run else 'has not run'}; {others}")


def _is_within(path: str, name: str) -> bool:
    return path == name or path.startswith((f"{name}#", f"{name}["))


def _is_call(execution: ExecutionRecord) -> bool:
    """A loop has the agent and the session of its last round, but no logs."""
    return bool(_agent_of(execution) and execution.folder)


def _agent_of(execution: ExecutionRecord) -> str | None:
    return next((event.agent for event in (execution.finished, execution.started) if event and event.agent), None)


def _is_from(execution: ExecutionRecord, first_attempt: int) -> bool:
    found = re.fullmatch(r"attempt-(\d+)/[^/]+", str(execution.folder))
    return found is not None and int(found[1]) >= first_attempt


def read_call(run: RunFolder, execution: ExecutionRecord) -> RecordedCall:
    agent, path, session_id = str(_agent_of(execution)), execution.path, execution.session_id
    if agent not in CLIS:
        raise UsageError(f"`{path}` ran on `{agent}`, which has no session to open; only {', '.join(CLIS)} have")
    # Its folder, variables and mounts are those of another machine, and only the archive vouches for them.
    note = read_import_note(run.path)
    if note and not _is_from(execution, note.next_attempt):
        raise UsageError(f"`{path}` ran before the run was imported, so attach to it where it ran")
    if not session_id:
        raise UsageError(f"`{path}` has no session: {agent} ended before it named one")
    # The CLI gave this id, perhaps from inside a sandbox, and it goes on a command line.
    if not (session_id[0].isalnum() and session_id.replace("-", "").replace("_", "").isalnum()):
        raise UsageError(f"`{path}` has no session: {session_id!r} is no id")
    given = read_given(run.path, execution.folder)
    if not {"argv", "cwd"} <= given.keys():
        raise RecordAccessError(f"the record in {run.path} no longer says how `{path}` was started")
    if given["argv"][0] != agent:
        raise UsageError(f"`{path}` ran on the workflow's own `{agent}`, whose command line sandrun does not know")
    return RecordedCall(
        node=execution.node,
        path=path,
        agent=agent,
        session_id=session_id,
        folder=run.path / str(execution.folder),
        argv=given["argv"],
        cwd=given["cwd"],
        env=given.get("env", {}),
        is_sandboxed="sandbox" in given,
    )
