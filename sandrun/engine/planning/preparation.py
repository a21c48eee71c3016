"""From a command line to an attempt that may start: its workflow, its inputs, and the run that it belongs to."""

import os
import secrets
import shlex
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sandrun.engine.budget import Ledger
from sandrun.engine.context import AttemptOptions, outer_names
from sandrun.engine.planning.preflight import load_checked
from sandrun.engine.planning.secrets import (
    add_declared_secrets,
    add_environment_secrets,
    add_given_secrets,
    holds_own_secret,
)
from sandrun.engine.resuming.digests import Digests
from sandrun.engine.resuming.history import History
from sandrun.errors import InputError, RecordAccessError, ResumeError, TemplateError, WorkflowError
from sandrun.events import Event, RunCreated
from sandrun.light_dataclasses import light_dataclass
from sandrun.masking import Masker, MissingSecret
from sandrun.records.catalogue import job_mark
from sandrun.records.state import RunState
from sandrun.records.store import Claim, RunFolder, Store
from sandrun.text import digest, plural
from sandrun.workflow.inputs import read_assignments, resolve_inputs
from sandrun.workflow.load import LoadedWorkflow, load_workflow
from sandrun.workflow.settings import Overrides
from sandrun.workflow.templates import Renderer


@light_dataclass
class AttemptRequest:
    assignments: list[str]
    overrides: Overrides
    options: AttemptOptions
    events_file: Path | None = None
    from_node: str | None = None
    wants_whole_result: bool = True
    """With every round and item, as opposed to a summary."""
    lifeline: int | None = None
    """A pipe from the harness. It closes if the harness dies."""


@dataclass
class Past:
    """A run that is to be continued, claimed so that no other runner can."""

    claim: Claim
    state: RunState
    history: History
    ledger: Ledger


@dataclass
class Preparation:
    request: AttemptRequest
    loaded: LoadedWorkflow
    inputs: dict[str, Any]
    masker: Masker
    store: Store
    past: Past | None
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.folder = self.past.claim.folder if self.past else self.store.folder(secrets.token_hex(5))
        self.attempt = len(self.past.state.attempts) + 1 if self.past else 1
        self.attempts_left = self.loaded.workflow.max_attempts - (self.past.state.counted_attempts if self.past else 0)
        if self.attempts_left <= 1:
            self.request = replace(self.request, options=replace(self.request.options, last_attempt=True))
        try:
            self.env = Renderer(self.loaded.templates, self.names({})).variables(self.loaded.workflow.env)
        except TemplateError as error:
            raise WorkflowError(self.loaded.document.problem(("env",), error.info.message)) from None
        add_declared_secrets(self.masker, self.loaded, self.env, Renderer(self.loaded.templates, self.names(self.env)))

    def note_if_cut_short(self, planned_retries: int) -> None:
        if planned_retries >= self.attempts_left and not self.request.options.force:
            most, left = self.loaded.workflow.max_attempts, plural(self.attempts_left, "attempt")
            cut = f"max_attempts of {most} leaves this run {left}, not the {planned_retries + 1} of --max-retries"
            self.notes.append(f"{cut} {planned_retries}; raise it in the file to use them all")

    def names(self, env: dict[str, str]) -> dict[str, Any]:
        return outer_names(self.inputs, env, self.folder.id, self.attempt, self.folder.artifacts)

    @property
    def public_inputs(self) -> dict[str, Any]:
        """A default that holds a secret is left out, as the next attempt takes it from the file."""
        public = _public(self.loaded, self.inputs)
        return {
            name: value for name, value in public.items() if not self._is_secret(name) or not self._is_default(name)
        }

    @property
    def secret_inputs(self) -> list[str]:
        """Those that a later attempt must be given again."""
        return [name for name in self.inputs if self._is_secret(name) and not self._is_default(name)]

    def _is_secret(self, name: str) -> bool:
        return self.loaded.workflow.inputs[name].secret or holds_own_secret(self.masker, name, self.inputs[name])

    def _is_default(self, name: str) -> bool:
        return bool(self.inputs[name] == self.loaded.workflow.inputs[name].default)

    @property
    def header(self) -> RunCreated:
        return RunCreated(
            run_id=self.folder.id,
            workflow=self.loaded.name,
            file=str(self.loaded.path),
            directory=os.getcwd(),
            inputs_digest=_inputs_digest(self.loaded, self.inputs, self.masker),
        )

    @property
    def afresh(self) -> str:
        return _afresh(self.loaded.document.file)


def prepare_run(file: Path, request: AttemptRequest, masker: Masker, resume: bool, held: ExitStack) -> Preparation:
    """A new run; or with `resume`, the latest of this file, directory and inputs if it did not succeed."""
    loaded = load_checked(file, request.overrides)
    fresh = _fresh(loaded, request, masker)
    if not resume:
        return fresh
    latest = _latest_like(fresh)
    past = _claim(latest, fresh.afresh, held) if latest else None
    if past is None:
        fresh.notes.append("there is no earlier run of this file, directory and inputs, so this is a new run")
    elif past.state.status == "succeeded":
        past.claim.close()
        fresh.notes.append(f"the latest run, {past.claim.folder.id}, succeeded, so this is a new run")
    else:
        return _continuing(Preparation(request, loaded, fresh.inputs, masker, fresh.store, past))
    return fresh


def find_run(file: Path, assignments: list[str], masker: Masker) -> RunFolder:
    """The run that `run --resume` would look at."""
    request = AttemptRequest(assignments, Overrides(), AttemptOptions())
    if latest := _latest_like(_fresh(load_workflow(file, request.overrides, lambda _: None), request, masker)):
        return latest
    raise RecordAccessError(f"there is no run of {file} in this directory with these inputs; `sandrun runs` lists them")


def _fresh(loaded: LoadedWorkflow, request: AttemptRequest, masker: Masker) -> Preparation:
    inputs = resolve_inputs(loaded.workflow.inputs, read_assignments(request.assignments), {})
    add_given_secrets(masker, loaded, inputs)
    return Preparation(request, loaded, inputs, masker, Store(), None)


def _latest_like(fresh: Preparation) -> RunFolder | None:
    header, public = fresh.header, _public(fresh.loaded, fresh.inputs)
    as_first_recorded = digest(sorted(fresh.masker.mask_as_format_1(public).items()))
    marks = dict.fromkeys(map(job_mark, (header, replace(header, inputs_digest=as_first_recorded))))
    return next((run for mark in marks for run in fresh.store.newest_first(mark)), None)


def prepare_resume(
    name: str, request: AttemptRequest, masker: Masker, same_inputs: bool, held: ExitStack
) -> Preparation:
    """Another attempt at a named run. With `same_inputs`, only secrets are taken from the command line."""
    store = Store()
    folder = store.find(name, only_nearby=True)
    created = folder.header()
    past = _claim(folder, _afresh(created.file), held)
    has_failures = past.state.attempts and past.state.attempts[-1].handled_failures
    if past.state.status == "succeeded" and not (has_failures and request.options.retries_failed):
        fix = "--failed runs its handled failures again" if has_failures else _afresh(created.file)
        raise ResumeError(f"run {folder.id} has succeeded, so there is nothing to resume; {fix}")
    given = read_assignments(request.assignments)
    try:
        os.chdir(created.directory)
    except OSError as error:
        raise ResumeError(f"run {folder.id} ran in {created.directory}: {error.strerror}") from None
    last = past.state.attempts[-1].started if past.state.attempts else None
    flags = request.overrides
    if last and flags.agent in (None, last.agent):
        request = replace(request, overrides=replace(flags, agent=last.agent, model=flags.model or last.model))
    file = Path(created.file)
    loaded = load_checked(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file, request.overrides)
    add_environment_secrets(masker, loaded)
    earlier = _restorable(last.inputs if last else {}, masker.unmask)
    if same_inputs:
        given = {name: value for name, value in given.items() if name not in earlier}
    elif last is None and loaded.workflow.inputs:
        raise ResumeError(f"run {folder.id} died before it recorded its inputs; {_afresh(created.file)}")
    unstored = [name for name in (*last.secret_inputs, *last.inputs) if name not in earlier] if last else []
    if again := [name for name in unstored if name in loaded.workflow.inputs and name not in given]:
        raise InputError(*(f"the input `{name}` is secret and was not stored; pass -i {name}=VALUE" for name in again))
    inputs = resolve_inputs(loaded.workflow.inputs, given, earlier)
    add_given_secrets(masker, loaded, inputs)
    return _continuing(Preparation(request, loaded, inputs, masker, store, past))


def _restorable(recorded: dict[str, Any], unmask: Callable[[Any], Any]) -> dict[str, Any]:
    inputs = {}
    for name, value in recorded.items():
        with suppress(MissingSecret):
            inputs[name] = unmask(value)
    return inputs


def _claim(folder: RunFolder, afresh: str, held: ExitStack) -> Past:
    claim = held.enter_context(Claim(folder))
    if not claim.acquire():
        raise ResumeError(f"run {folder.id} is still running; wait for it to end, or {afresh}")
    history, ledger = History(), Ledger()

    def remember(event: Event) -> None:
        history.apply(event)
        ledger.apply(event)

    return Past(claim, folder.read(remember), history, ledger)


def _continuing(preparation: Preparation) -> Preparation:
    assert preparation.past
    run_id, most = preparation.folder.id, preparation.loaded.workflow.max_attempts
    if preparation.attempts_left < 1 and not preparation.request.options.force:
        fix = f"pass --force for one more, or {preparation.afresh}"
        raise ResumeError(f"run {run_id} has used its max_attempts of {most}; {fix}")
    attempts, request = preparation.past.state.attempts, preparation.request
    if attempts and attempts[-1].started.keep_going:
        preparation.request = replace(request, options=replace(request.options, keep_going=True))
    if preparation.past.state.is_torn:
        preparation.notes.append("the record's last line was cut short and is dropped; all before it is intact")
    return preparation


def _afresh(file: str) -> str:
    return f"start afresh with `sandrun run {shlex.quote(file)}`"


def _public(loaded: LoadedWorkflow, inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if not loaded.workflow.inputs[name].secret}


def _inputs_digest(loaded: LoadedWorkflow, inputs: dict[str, Any], masker: Masker) -> str:
    return Digests(masker, str(loaded.path), {}).of([sorted(_public(loaded, inputs).items())])[:24]
