"""Finds a run to continue, claims it, and prepares its next attempt.

This is the one place that loads `resume/`. The runner reaches that through the `Past` of its preparation.
"""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sandrun.attempt.preflight import load_checked
from sandrun.attempt.preparation import (
    AttemptRequest,
    Preparation,
    digest_of_inputs,
    how_to_start_afresh,
    inline_workflow_of,
    prepare_run,
    without_secret_inputs,
)
from sandrun.engine.budget import Ledger
from sandrun.engine.context import AttemptContext, AttemptOptions
from sandrun.engine.execution import Reuse
from sandrun.engine.history import History
from sandrun.engine.secrets import add_env_secrets, add_input_secrets
from sandrun.engine.survivors import end_survivors, guard_processes
from sandrun.errors import InputError, RecordAccessError, ResumeError
from sandrun.events import AttemptStarted, Event
from sandrun.git.layout import repository_of
from sandrun.masking import Masker, MissingSecret
from sandrun.process.spawn import Spawner
from sandrun.records.side_files import read_import_note
from sandrun.records.state import RunState
from sandrun.records.store import Claim, RunFolder, Store, file_tag, job_tag
from sandrun.resume.format_1_digests import Format1Masks
from sandrun.resume.plan import ResumePlan, plan_resume
from sandrun.resume.relocation import Relocation
from sandrun.resume.reuse import RecordedReuse
from sandrun.text import digest
from sandrun.workflow.inputs import read_assignments, resolve_inputs
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.options import Overrides


class Past:
    """A run that is to be continued. It is claimed, so that no other runner can continue it."""

    def __init__(self, claim: Claim) -> None:
        self.claim = claim
        self.history = History()
        self.ledger = Ledger()
        self.state = claim.folder.read(self._remember)

    def _remember(self, event: Event) -> None:
        self.history.apply(event)
        self.ledger.apply(event)

    async def end_processes(self, spawner: Spawner) -> None:
        """Makes sure that no process of its earlier attempts is left."""
        guard_processes(self.claim, spawner)
        await end_survivors(self.claim.folder, has_crashed=self.state.status == "crashed")

    async def plan(self, rehearsal: AttemptContext, start: str | None, afresh: str, is_shown: bool) -> ResumePlan:
        """Calls `plan_resume`, so that the runner need not import `resume/`."""
        return await plan_resume(rehearsal, start, afresh, is_shown)

    def reuse_for(self, attempt: AttemptContext) -> Reuse:
        return RecordedReuse(attempt)


def prepare_latest(
    loaded: LoadedWorkflow, request: AttemptRequest, directory: Path, masker: Masker, held: ExitStack
) -> Preparation:
    """Continues the latest run of this file, directory and inputs if it can, and else prepares a new one."""
    fresh = prepare_run(loaded, request, directory, masker)
    latest = _latest_like(fresh)
    if latest is None:
        fresh.notes.append("there is no earlier run of this file, directory and inputs, so this is a new run")
        return fresh
    past = _claim(latest, fresh.how_to_start_afresh, held)
    reason = _why_it_is_over(past.state, fresh)
    if reason:
        past.claim.close()
        fresh.notes.append(f"the latest run, {past.claim.folder.id}, {reason}, so this is a new run")
        return fresh
    return _continuing(Preparation(request, directory, loaded, fresh.inputs, masker, fresh.store, past))


def _why_it_is_over(state: RunState, fresh: Preparation) -> str | None:
    """Returns why a run is not worth resuming, or None.

    A run that is stuck at a backlog's item counts as over, since each resume would end the same way. A new run repeats
    no finished item, as the backlog's memory has them.
    """
    if state.status == "succeeded":
        return "succeeded"
    if not state.attempts:
        return None
    attempt = state.attempts[-1]
    error = attempt.finished.error if attempt.finished else None
    if not (error and error.node):
        return None
    items = [row for row in attempt.items.around_path(error.node) if row.is_of_backlog]
    if error.retryable is False and any(row.state == "parked" for row in items):
        return "ended at a parked item"
    if items and state.has_used(fresh.loaded.workflow.max_attempts) and not fresh.request.options.force:
        return "has used its max_attempts"
    return None


def find_run(file: Path, assignments: list[str], env: Mapping[str, str], directory: Path, masker: Masker) -> RunFolder:
    """Returns the run that `run --resume` would consider."""
    request = AttemptRequest(read_assignments(assignments), env, Overrides(), AttemptOptions())
    loaded = load_checked(file, request.overrides, is_to_run=False)
    latest = _latest_like(prepare_run(loaded, request, directory, masker))
    if latest:
        return latest
    raise RecordAccessError(f"there is no run of {file} in this directory with these inputs; `sandrun runs` lists them")


def _latest_like(fresh: Preparation) -> RunFolder | None:
    """Returns the latest run with the same file, directory and inputs."""
    header = fresh.header
    public = without_secret_inputs(fresh.loaded, fresh.inputs)
    masked = Format1Masks(fresh.masker).mask_inputs(public)
    format_1_header = replace(header, inputs_digest=digest(sorted(masked.items())))
    for each in (header, format_1_header):
        latest = next(iter(fresh.store.newest_first(job_tag(each))), None)
        if latest:
            return latest
    return _imported_like(fresh)


def _imported_like(fresh: Preparation) -> RunFolder | None:
    """Returns the latest imported run with the same file, directory and inputs.

    Its digest was made with the paths of the machine where it began, both in the inputs and as the salt.
    """
    root = repository_of(fresh.directory) or str(fresh.directory)
    public = without_secret_inputs(fresh.loaded, fresh.inputs)
    for run in fresh.store.newest_first(file_tag(str(fresh.loaded.path))):
        note = read_import_note(run.path)
        if not note:
            continue
        header = run.header()
        if header.directory == str(fresh.directory):
            back = Relocation({str(fresh.store.home): note.origin.home, root: note.origin.root})
            if header.inputs_digest == digest_of_inputs(note.origin.file, back.of_value(public), fresh.masker):
                return run
    return None


def claim_run(store: Store, name: str, request: AttemptRequest, held: ExitStack) -> Past:
    """Claims the run that `sandrun resume` names, unless nothing is left to do in it."""
    folder = store.find(name, only_nearby=True)
    afresh = how_to_start_afresh(folder.header().file)
    past = _claim(folder, afresh, held)
    has_failures = past.state.attempts and past.state.attempts[-1].handled_failures
    if past.state.status == "succeeded" and not (has_failures and request.options.retries_failed):
        fix = "--failed runs its handled failures again" if has_failures else afresh
        raise ResumeError(f"run {folder.id} has succeeded, so there is nothing to resume; {fix}")
    return past


def prepare_resume(
    store: Store, past: Past, request: AttemptRequest, directory: Path, masker: Masker, same_inputs: bool
) -> Preparation:
    """Prepares another attempt at a claimed run. With `same_inputs`, only secrets are taken from the command line."""
    state = past.state
    last = state.attempts[-1].started if state.attempts else None
    if last:
        request = replace(request, overrides=_with_agent_of(last, request.overrides))
    file = Path(state.created.file)
    if file.is_relative_to(directory):
        file = file.relative_to(directory)
    loaded = load_checked(file, request.overrides, inline=inline_workflow_of(state))
    add_env_secrets(masker, loaded, request.env)
    if last:
        inputs = _inputs_after(last, loaded, request.inputs, masker, same_inputs)
    elif loaded.workflow.inputs and not same_inputs:
        afresh = how_to_start_afresh(state.created.file)
        raise ResumeError(f"run {past.claim.folder.id} died before it recorded its inputs; {afresh}")
    else:
        inputs = resolve_inputs(loaded.workflow.inputs, request.inputs, {})
    add_input_secrets(masker, loaded, inputs)
    if loaded.inline:  # Only now are all the secrets known that the record may have masked in it.
        loaded = load_checked(file, request.overrides, inline=_unmasked_workflow(loaded.inline, masker))
    return _continuing(Preparation(request, directory, loaded, inputs, masker, store, past))


def _unmasked_workflow(recorded: dict[str, Any], masker: Masker) -> dict[str, Any]:
    try:
        return dict(masker.unmask(recorded))
    except MissingSecret as missing:
        raise ResumeError(f"{missing.info.message}; repeat the run's command with --resume") from None


def _with_agent_of(last: AttemptStarted, flags: Overrides) -> Overrides:
    """Keeps the last attempt's `--agent` and `--model`. Another agent does not inherit the model."""
    if flags.agent not in (None, last.agent):
        return flags
    return flags._replace(agent=last.agent, model=flags.model or last.model)


def _inputs_after(
    last: AttemptStarted, loaded: LoadedWorkflow, given: Mapping[str, str | Path], masker: Masker, same_inputs: bool
) -> dict[str, Any]:
    """Returns the last attempt's inputs, with those that are `given` now. A secret one must be given again."""
    recorded = {}
    for name, value in last.inputs.items():
        with suppress(MissingSecret):
            recorded[name] = masker.unmask(value)
    if same_inputs:
        given = {name: value for name, value in given.items() if name not in recorded}
    problems = []
    for name in dict.fromkeys([*last.secret_inputs, *last.inputs]):
        if name in loaded.workflow.inputs and name not in recorded and name not in given:
            problems.append(f"the input `{name}` is secret and was not stored; pass -i {name}=VALUE")
    if problems:
        raise InputError(*problems)
    return resolve_inputs(loaded.workflow.inputs, given, recorded)


def _claim(folder: RunFolder, afresh: str, held: ExitStack) -> Past:
    claim = held.enter_context(Claim(folder))
    if not claim.acquire():
        raise ResumeError(f"run {folder.id} is still running or is attached to; wait for that to end, or {afresh}")
    return Past(claim)


def _continuing(preparation: Preparation) -> Preparation:
    """Refuses an attempt past `max_attempts`, and carries over what the last attempt was asked to do."""
    assert preparation.past
    state = preparation.past.state
    refusal = state.max_attempts_refusal(preparation.loaded.workflow.max_attempts)
    if refusal and not preparation.request.options.force:
        raise ResumeError(f"{refusal}; pass --force for one more, or {preparation.how_to_start_afresh}")
    request = preparation.request
    if state.attempts and state.attempts[-1].started.keep_going:
        preparation.request = replace(request, options=request.options._replace(keep_going=True))
    if state.is_torn:
        preparation.notes.append("the record's last line was cut short and is dropped; all before it is intact")
    return preparation
