"""Prepares an attempt: it resolves the inputs, names the run and makes the root scope. See also `continuing.py`."""

import secrets
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sandrun.attempt.preflight import check_arguments
from sandrun.engine.context import AttemptOptions
from sandrun.engine.definitions import Definitions
from sandrun.engine.digests import ValueDigests
from sandrun.engine.scope import Environment, FileScope, Scope, Workplace
from sandrun.engine.secrets import add_env_secrets, add_input_secrets, holds_own_secret
from sandrun.errors import TemplateError, WorkflowError
from sandrun.events import RunCreated
from sandrun.masking import Masker
from sandrun.records.state import RunState
from sandrun.records.store import RunFolder, Store
from sandrun.text import plural
from sandrun.workflow.inputs import resolve_inputs
from sandrun.workflow.load import INLINE_FILE, LoadedWorkflow
from sandrun.workflow.options import Overrides

if TYPE_CHECKING:
    from sandrun.attempt.continuing import Past


@dataclass(eq=False, repr=False)
class AttemptRequest:
    """What the command line asks for. The engine takes its environment from here, and not from the process."""

    inputs: Mapping[str, str | Path]
    env: Mapping[str, str]
    overrides: Overrides
    options: AttemptOptions
    events_file: Path | None = None
    from_node: str | None = None
    wants_whole_result: bool = True
    """The result is to list every round and item, and not only a summary."""


@dataclass(eq=False, repr=False)
class Preparation:
    """An attempt that is loaded and has its inputs. Nothing is recorded yet."""

    request: AttemptRequest
    directory: Path
    loaded: LoadedWorkflow
    inputs: dict[str, Any]
    masker: Masker
    store: Store
    past: "Past | None"
    notes: list[str] = field(default_factory=list)

    # These follow from the fields above.
    folder: RunFolder = field(init=False)
    attempt: int = field(init=False)
    attempts_left: int = field(init=False)
    scope: Scope = field(init=False)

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
            self.request = replace(self.request, options=self.request.options._replace(last_attempt=True))
        self.scope = self._root_scope()
        self.scope.mask_declared_secrets(self.masker)
        check_arguments(self.loaded, self.inputs)

    def _root_scope(self) -> Scope:
        file = FileScope(self.loaded, self.inputs, Definitions(self.loaded))
        names = {"id": self.folder.id, "attempt": self.attempt, "artifacts": str(self.folder.artifacts)}
        bare = Scope(file, Workplace(self.directory), Environment(self.request.env), names)
        try:
            return bare.with_env(bare.renderer().variables(self.loaded.workflow.env))
        except TemplateError as error:
            raise WorkflowError(self.loaded.document.problem(("env",), error.info.message)) from None

    def note_if_cut_short(self, planned_retries: int) -> None:
        """Tells the user if `max_attempts` allows fewer attempts than `sandrun retry` was asked for."""
        if planned_retries >= self.attempts_left and not self.request.options.force:
            most = self.loaded.workflow.max_attempts
            left = plural(self.attempts_left, "attempt")
            cut = f"max_attempts of {most} leaves this run {left}, not the {planned_retries + 1} of --max-retries"
            self.notes.append(f"{cut} {planned_retries}; raise it in the file to use them all")

    @property
    def public_inputs(self) -> dict[str, Any]:
        """Returns the inputs to record. A default with a secret is left out, as the workflow file has it."""
        public = without_secret_inputs(self.loaded, self.inputs)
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
        public = without_secret_inputs(self.loaded, self.inputs)
        return RunCreated(
            run_id=self.folder.id,
            workflow=self.loaded.name,
            file=str(self.loaded.path),
            directory=str(self.directory),
            inputs_digest=digest_of_inputs(str(self.loaded.path), public, self.masker),
        )

    @property
    def how_to_start_afresh(self) -> str:
        return how_to_start_afresh(self.loaded.document.file)


def prepare_run(loaded: LoadedWorkflow, request: AttemptRequest, directory: Path, masker: Masker) -> Preparation:
    """Prepares a new run."""
    inputs = resolve_inputs(loaded.workflow.inputs, request.inputs, {})
    add_env_secrets(masker, loaded, request.env)
    add_input_secrets(masker, loaded, inputs)
    return Preparation(request, directory, loaded, inputs, masker, Store(), None)


def inline_workflow_of(state: RunState) -> dict[str, Any] | None:
    """Returns the workflow of a run that has no file, as its last attempt recorded it."""
    if state.attempts and _is_inline(state.created.file):
        return state.attempts[-1].started.inline_workflow
    return None


def _is_inline(file: str) -> bool:
    return Path(file).name == INLINE_FILE.name


def how_to_start_afresh(file: str) -> str:
    if _is_inline(file):
        return "start afresh: repeat the run's command, without --resume"
    return f"start afresh with `sandrun run {shlex.quote(file)}`"


def without_secret_inputs(loaded: LoadedWorkflow, inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if not loaded.workflow.inputs[name].secret}


def digest_of_inputs(file: str, public: dict[str, Any], masker: Masker) -> str:
    """Returns the digest by which `run --resume` finds the runs with these inputs."""
    return ValueDigests(masker, file, {}).of([sorted(public.items())])[:24]
