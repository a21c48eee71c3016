"""This module prepares an attempt: it loads the workflow, resolves the inputs, and finds or names the run."""

import secrets
import shlex
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sandrun.attempt.preflight import check_arguments, load_checked
from sandrun.engine.budget import Ledger
from sandrun.engine.context import AttemptOptions
from sandrun.engine.definitions import Definitions
from sandrun.engine.digests import ValueDigests
from sandrun.engine.history import History
from sandrun.engine.scope import Environment, FileScope, Scope
from sandrun.engine.secrets import add_declared_secrets, add_env_secrets, add_input_secrets, holds_own_secret
from sandrun.errors import InputError, RecordAccessError, ResumeError, TemplateError, WorkflowError
from sandrun.events import Event, RunCreated
from sandrun.git.layout import repository_of
from sandrun.masking import Masker, MissingSecret
from sandrun.records.state import RunState
from sandrun.records.store import Claim, RunFolder, Store, file_mark, job_mark
from sandrun.text import digest, plural
from sandrun.workflow.inputs import read_assignments, resolve_inputs
from sandrun.workflow.load import INLINE_FILE, LoadedWorkflow
from sandrun.workflow.options import Overrides


@dataclass(eq=False)
class AttemptRequest:
    """This is what the command line asks for. The engine takes its environment from here, and not from the process."""

    inputs: Mapping[str, str | Path]
    env: Mapping[str, str]
    overrides: Overrides
    options: AttemptOptions
    events_file: Path | None = None
    from_node: str | None = None
    wants_whole_result: bool = True
    """The result is to list every round and item, and not only a summary."""


@dataclass(eq=False)
class Past:
    """This is a run that is to be continued. It is claimed, so that no other runner can continue it."""

    claim: Claim
    state: RunState
    history: History
    ledger: Ledger


@dataclass(eq=False)
class Preparation:
    """This is an attempt that is loaded and has its inputs. Nothing is recorded yet."""

    request: AttemptRequest
    directory: Path
    loaded: LoadedWorkflow
    inputs: dict[str, Any]
    masker: Masker
    store: Store
    past: Past | None
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.loaded = self.loaded.with_inputs(self.inputs)
        self.attempts_left = self.loaded.workflow.max_attempts
        if self.past:
            self.folder = self.past.claim.folder
            self.attempt = len(self.past.state.attempts) + 1
            self.attempts_left -= self.past.state.counted_attempts
        else:
            self.folder = self.store.folder(secrets.token_hex(5))
            self.attempt = 1
        if self.attempts_left <= 1:
            self.request = replace(self.request, options=replace(self.request.options, last_attempt=True))
        file = FileScope(self.loaded, self.inputs, Definitions(self.loaded))
        names = {"id": self.folder.id, "attempt": self.attempt, "artifacts": str(self.folder.artifacts)}
        bare = Scope(file, self.directory, Environment(self.request.env), names)
        try:
            self.scope = bare.with_env(bare.renderer().variables(self.loaded.workflow.env))
        except TemplateError as error:
            raise WorkflowError(self.loaded.document.problem(("env",), error.info.message)) from None
        add_declared_secrets(self.masker, self.scope)
        check_arguments(self.loaded, self.inputs)

    def note_if_cut_short(self, planned_retries: int) -> None:
        if planned_retries >= self.attempts_left and not self.request.options.force:
            most = self.loaded.workflow.max_attempts
            left = plural(self.attempts_left, "attempt")
            cut = f"max_attempts of {most} leaves this run {left}, not the {planned_retries + 1} of --max-retries"
            self.notes.append(f"{cut} {planned_retries}; raise it in the file to use them all")

    @property
    def public_inputs(self) -> dict[str, Any]:
        """Returns the inputs to record. A default with a secret is left out, as the workflow file has it."""
        public = _public(self.loaded, self.inputs)
        return {name: value for name, value in public.items() if not (self._is_secret(name) and self._is_default(name))}

    @property
    def secret_inputs(self) -> list[str]:
        """Returns the names of the inputs that a later attempt must be given again."""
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
            directory=str(self.directory),
            inputs_digest=_inputs_digest(str(self.loaded.path), _public(self.loaded, self.inputs), self.masker),
        )

    @property
    def afresh(self) -> str:
        return _afresh(self.loaded.document.file)


def prepare_run(
    loaded: LoadedWorkflow, request: AttemptRequest, directory: Path, masker: Masker, resume: bool, held: ExitStack
) -> Preparation:
    """Prepares a new run. With `resume`, it continues the latest of this file, directory and inputs if it can."""
    fresh = _fresh(loaded, request, directory, masker)
    if not resume:
        return fresh
    latest = _latest_like(fresh)
    past = _claim(latest, fresh.afresh, held) if latest else None
    if past is None:
        fresh.notes.append("there is no earlier run of this file, directory and inputs, so this is a new run")
        return fresh
    reason = "succeeded" if past.state.status == "succeeded" else _why_its_backlog_is_over(past.state, fresh)
    if reason:
        past.claim.close()
        fresh.notes.append(f"the latest run, {past.claim.folder.id}, {reason}, so this is a new run")
        return fresh
    return _continuing(Preparation(request, directory, loaded, fresh.inputs, masker, fresh.store, past))


def _why_its_backlog_is_over(state: RunState, fresh: Preparation) -> str | None:
    """Returns why a backlog's run is not worth resuming, or None.

    A resume would end the same way night after night, while the memory keeps a new run from repeating anything.
    """
    attempt = state.attempts[-1] if state.attempts else None
    error = attempt.finished.error if attempt and attempt.finished else None
    if not (attempt and error and error.node):
        return None
    items = [row for row in attempt.items.around_path(error.node) if row.is_of_backlog]
    if error.retryable is False and any(row.state == "parked" for row in items):
        return "ended at a parked item"
    if items and state.counted_attempts >= fresh.loaded.workflow.max_attempts and not fresh.request.options.force:
        return "has used its max_attempts"
    return None


def find_run(file: Path, assignments: list[str], env: Mapping[str, str], directory: Path, masker: Masker) -> RunFolder:
    """Returns the run that `run --resume` would consider."""
    request = AttemptRequest(read_assignments(assignments), env, Overrides(), AttemptOptions())
    loaded = load_checked(file, request.overrides, is_to_run=False)
    latest = _latest_like(_fresh(loaded, request, directory, masker))
    if latest:
        return latest
    raise RecordAccessError(f"there is no run of {file} in this directory with these inputs; `sandrun runs` lists them")


def _fresh(loaded: LoadedWorkflow, request: AttemptRequest, directory: Path, masker: Masker) -> Preparation:
    inputs = resolve_inputs(loaded.workflow.inputs, request.inputs, {})
    add_env_secrets(masker, loaded, request.env)
    add_input_secrets(masker, loaded, inputs)
    return Preparation(request, directory, loaded, inputs, masker, Store(), None)


def _latest_like(fresh: Preparation) -> RunFolder | None:
    """Returns the latest run with the same file, directory and inputs."""
    header = fresh.header
    public = _public(fresh.loaded, fresh.inputs)
    as_first_recorded = digest(sorted(fresh.masker.format_1.mask_inputs(public).items()))
    marks = dict.fromkeys(map(job_mark, (header, replace(header, inputs_digest=as_first_recorded))))
    for mark in marks:
        for run in fresh.store.newest_first(mark):
            return run
    return _imported_like(fresh)


def _imported_like(fresh: Preparation) -> RunFolder | None:
    """Returns the latest imported run with the same file, directory and inputs.

    Its digest was made with the paths of the machine where it began, both in the inputs and as the salt.
    """
    from sandrun.records.side_files import read_import_note
    from sandrun.resume.relocation import Relocation

    root = repository_of(fresh.directory) or str(fresh.directory)
    public = _public(fresh.loaded, fresh.inputs)
    for run in fresh.store.newest_first(file_mark(str(fresh.loaded.path))):
        note = read_import_note(run.path)
        if not note:
            continue
        header = run.header()
        if header.directory == str(fresh.directory):
            back = Relocation({str(fresh.store.home): note.origin.home, root: note.origin.root})
            if header.inputs_digest == _inputs_digest(note.origin.file, back.of_value(public), fresh.masker):
                return run
    return None


def claim_run(store: Store, name: str, request: AttemptRequest, held: ExitStack) -> Past:
    folder = store.find(name, only_nearby=True)
    afresh = _afresh(folder.header().file)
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
    folder = past.claim.folder
    created = past.state.created
    given = request.inputs
    last = past.state.attempts[-1].started if past.state.attempts else None
    flags = request.overrides
    if last and flags.agent in (None, last.agent):
        request = replace(request, overrides=replace(flags, agent=last.agent, model=flags.model or last.model))
    file = Path(created.file)
    if file.is_relative_to(directory):
        file = file.relative_to(directory)
    loaded = load_checked(file, request.overrides, inline=inline_workflow_of(past.state))
    add_env_secrets(masker, loaded, request.env)
    earlier = _restorable(last.inputs if last else {}, masker.unmask)
    if same_inputs:
        given = {name: value for name, value in given.items() if name not in earlier}
    elif last is None and loaded.workflow.inputs:
        raise ResumeError(f"run {folder.id} died before it recorded its inputs; {_afresh(created.file)}")
    unstored = [name for name in (*last.secret_inputs, *last.inputs) if name not in earlier] if last else []
    again = [name for name in dict.fromkeys(unstored) if name in loaded.workflow.inputs and name not in given]
    if again:
        raise InputError(*(f"the input `{name}` is secret and was not stored; pass -i {name}=VALUE" for name in again))
    inputs = resolve_inputs(loaded.workflow.inputs, given, earlier)
    add_input_secrets(masker, loaded, inputs)
    if loaded.inline:  # Only now are all the secrets known that the record may have masked in it.
        loaded = load_checked(file, request.overrides, inline=_unmasked_workflow(loaded.inline, masker))
    return _continuing(Preparation(request, directory, loaded, inputs, masker, store, past))


def inline_workflow_of(state: RunState) -> dict[str, Any] | None:
    """Returns the workflow of a run that has no file, as its last attempt recorded it."""
    if state.attempts and _is_inline(state.created.file):
        return state.attempts[-1].started.inline_workflow
    return None


def _is_inline(file: str) -> bool:
    return Path(file).name == INLINE_FILE.name


def _unmasked_workflow(recorded: dict[str, Any], masker: Masker) -> dict[str, Any]:
    try:
        return dict(masker.unmask(recorded))
    except MissingSecret as missing:
        raise ResumeError(f"{missing.info.message}; repeat the run's command with --resume") from None


def _restorable(recorded: dict[str, Any], unmask: Callable[[Any], Any]) -> dict[str, Any]:
    inputs = {}
    for name, value in recorded.items():
        with suppress(MissingSecret):
            inputs[name] = unmask(value)
    return inputs


def _claim(folder: RunFolder, afresh: str, held: ExitStack) -> Past:
    claim = held.enter_context(Claim(folder))
    if not claim.acquire():
        raise ResumeError(f"run {folder.id} is still running or is attached to; wait for that to end, or {afresh}")
    history = History()
    ledger = Ledger()

    def remember(event: Event) -> None:
        history.apply(event)
        ledger.apply(event)

    return Past(claim, folder.read(remember), history, ledger)


def _continuing(preparation: Preparation) -> Preparation:
    assert preparation.past
    refusal = preparation.past.state.max_attempts_refusal(preparation.loaded.workflow.max_attempts)
    if refusal and not preparation.request.options.force:
        raise ResumeError(f"{refusal}; pass --force for one more, or {preparation.afresh}")
    attempts = preparation.past.state.attempts
    request = preparation.request
    if attempts and attempts[-1].started.keep_going:
        preparation.request = replace(request, options=replace(request.options, keep_going=True))
    if preparation.past.state.is_torn:
        preparation.notes.append("the record's last line was cut short and is dropped; all before it is intact")
    return preparation


def _afresh(file: str) -> str:
    if _is_inline(file):
        return "start afresh: repeat the run's command, without --resume"
    return f"start afresh with `sandrun run {shlex.quote(file)}`"


def _public(loaded: LoadedWorkflow, inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if not loaded.workflow.inputs[name].secret}


def _inputs_digest(file: str, public: dict[str, Any], masker: Masker) -> str:
    return ValueDigests(masker, file, {}).of([sorted(public.items())])[:24]
