"""`sandrun attach`: opens the session of a recorded agent call, so that a person can carry on the conversation.

`find_execution` finds the call that a name means, and `read_call` reads what that call was given. `Attachment` then
builds the CLI's interactive command, with the folder, the variables and the sandbox that the call had.
"""

import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sandrun.attempt.preflight import load_checked
from sandrun.engine.definitions import Definitions
from sandrun.engine.scope import Environment, FileScope, Scope, Workplace, declared_env
from sandrun.engine.secrets import add_env_secrets
from sandrun.errors import MissingProgramError, RecordAccessError, Refusal, TemplateError, UsageError
from sandrun.event_values import Worktree
from sandrun.events import AttemptStarted
from sandrun.execution_id import is_covered_by
from sandrun.git.calls import Git, without_repository
from sandrun.git.hooks import find_hooks, hook_variables
from sandrun.git.python_environments import python_variables, support_folder
from sandrun.masking import Masker, MissingSecret
from sandrun.masking.credentials import origin_if_url, origin_of
from sandrun.nodes.agent.cli_version import UnsupportedVersion, as_installed
from sandrun.nodes.agent.in_sandbox import in_sandbox
from sandrun.nodes.leaf import PrepareContext
from sandrun.process.spawn import Command, Spawner
from sandrun.process.terminal import taking_terminal
from sandrun.providers.base import Provider, interactive_argv
from sandrun.providers.registry import CLIS
from sandrun.records.attempts import ExecutionRecord
from sandrun.records.files import read_given
from sandrun.records.side_files import read_import_note
from sandrun.records.state import RunState
from sandrun.records.store import RunFolder
from sandrun.sandbox.backends import Backends
from sandrun.sandbox.confinement import Confinement
from sandrun.sandbox.programs import with_program
from sandrun.sandbox.recipe import Recipe, require_mountable
from sandrun.sandbox.sessions import add_logins, update_masked_copies
from sandrun.sandbox.spec import Mount, Sandbox
from sandrun.text import some, suggest
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.options import Overrides
from sandrun.workflow.templates import Renderer, Templates

_TERMINAL_VARIABLES = ("COLORTERM", "TERM_PROGRAM", "TERM_PROGRAM_VERSION")


@dataclass(eq=False, repr=False, kw_only=True)
class RecordedCall:
    """An agent call as the record has it, so its texts are still masked."""

    node: str
    path: str
    agent: str
    session_id: str
    folder: Path
    """The folder that holds the call's logs."""
    argv: list[str]
    cwd: str
    env: dict[str, str]
    is_sandboxed: bool


def find_execution(state: RunState, name: str) -> ExecutionRecord:
    """Finds the named call in the latest attempt that got to it. A loop's name will do, if it made only one call."""
    has_run = False
    for attempt in reversed(state.attempts):
        inside = [each for each in attempt.executions.values() if is_covered_by(each.path, name)]
        calls = [each for each in inside if _is_call(each)]
        if calls:
            return _only_call(calls, name)
        if any(each.started for each in inside):
            has_run = True
    raise UsageError(_why_no_call(state, name, has_run))


def _only_call(calls: list[ExecutionRecord], name: str) -> ExecutionRecord:
    exact = [each for each in calls if each.path == name]
    calls = exact or calls
    if len(calls) > 1:
        raise UsageError(f"`{name}` ran more than once; name one of {some([each.path for each in calls])}")
    return calls[0]


def _why_no_call(state: RunState, name: str, has_run: bool) -> str:
    known: list[str] = []
    with_session: list[str] = []
    for attempt in state.attempts:
        known += [*attempt.started.nodes, *attempt.executions]
        with_session += [each.path for each in attempt.executions.values() if each.session_id and _is_call(each)]
    if name not in known:
        return f"run {state.created.run_id} has no node `{name}`; {suggest(name, dict.fromkeys(known))}"
    fault = "is no agent" if has_run else "has not run"
    if not with_session:
        return f"`{name}` {fault}; no node of this run has a session"
    return f"`{name}` {fault}; these have a session: {some(list(dict.fromkeys(with_session)))}"


def _is_call(execution: ExecutionRecord) -> bool:
    # A loop has the agent and the session of its last round too, but it has no folder of logs.
    return bool(_agent_of(execution) and execution.folder)


def _agent_of(execution: ExecutionRecord) -> str | None:
    for event in (execution.finished, execution.started):
        if event and event.agent:
            return event.agent
    return None


def _ran_since(execution: ExecutionRecord, first_attempt: int) -> bool:
    found = re.fullmatch(r"attempt-(\d+)/[^/]+", str(execution.folder))
    return found is not None and int(found[1]) >= first_attempt


def read_call(run: RunFolder, execution: ExecutionRecord) -> RecordedCall:
    """Reads how the call was started. It raises a Refusal if there is no session that is safe to open."""
    agent = str(_agent_of(execution))
    path = execution.path
    session_id = execution.session_id
    if agent not in CLIS:
        raise UsageError(f"`{path}` ran on `{agent}`, which has no session to open; only {', '.join(CLIS)} have")
    # An imported call has the folder, variables and mounts of another machine, and only the archive vouches for them.
    note = read_import_note(run.path)
    if note and not _ran_since(execution, note.next_attempt):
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


def _declared_variables(
    call: RecordedCall, run: RunFolder, state: RunState, env: Mapping[str, str], masker: Masker
) -> dict[str, str]:
    """Returns the variables that the workflow declared for the call, or raises UsageError.

    The record has them all, except for secrets and the paths of URLs. Those come from the workflow file as it is now,
    or else from `env`.
    """

    @cache
    def from_file() -> Mapping[str, str]:
        return _variables_in_workflow_file(call, run, state, env, masker)

    def restore(name: str, recorded: str) -> str | None:
        is_cut_url = recorded == f"{origin_of(recorded)}/..."
        if is_cut_url:
            from_file()  # The host may be a secret that the masker only learns from the file.
        with suppress(MissingSecret):
            recorded = str(masker.unmask(recorded))
            if not is_cut_url:
                return recorded
        for value in (from_file().get(name), env.get(name)):
            if value is None:
                continue
            # An edit must not send the conversation to another host.
            if not is_cut_url or origin_if_url(value) == recorded:
                return value
        return None

    variables = {}
    missing = []
    for name, recorded in call.env.items():
        value = restore(name, recorded)
        if value is None:
            missing.append(f"{name} ({recorded})")
        else:
            variables[name] = value
    if missing:
        raise UsageError(
            f"`{call.path}` had variables that the record does not keep and the workflow file does not give: "
            f"{', '.join(missing)}; set them in the environment of `sandrun attach`"
        )
    return variables


def _variables_in_workflow_file(
    call: RecordedCall, run: RunFolder, state: RunState, env: Mapping[str, str], masker: Masker
) -> Mapping[str, str]:
    """Renders those of the call's variables that read only the environment, the run and its recorded inputs."""
    file = Path(state.created.file)
    if not file.is_file():
        return {}
    try:
        loaded = load_checked(file, Overrides(), is_to_run=False)
    except Refusal:
        return {}
    if call.node not in loaded.graph.nodes:
        return {}
    add_env_secrets(masker, loaded, env)
    started = state.attempts[-1].started
    inputs = _known_inputs(loaded, started, masker)
    names = {"id": run.id, "attempt": started.attempt, "artifacts": str(run.artifacts)}
    workplace = Workplace(Path(state.created.directory))
    scope = Scope(FileScope(loaded, inputs, Definitions(loaded)), workplace, Environment(env), names)
    scope = _with_rendered(scope, loaded.workflow.env)
    scope.mask_declared_secrets(masker)
    for node in loaded.graph.nodes[call.node].lineage[1:]:
        scope = _with_rendered(scope, node.spec.env)
        if node.used:
            used = scope.file.loaded.used[node.name]
            scope = Scope(FileScope(used, {}, scope.file.definitions), scope.workplace, scope.env, names)
            scope = _with_rendered(scope, used.workflow.env)
    return scope.env.declared


def _known_inputs(loaded: LoadedWorkflow, started: AttemptStarted, masker: Masker) -> dict[str, Any]:
    """Returns an attempt's inputs. One that held an unknown secret is left out, and does not get its default."""
    inputs = {name: each.default for name, each in loaded.workflow.inputs.items() if each.default is not None}
    for name in started.secret_inputs:
        inputs.pop(name, None)
    for name, value in started.inputs.items():
        inputs.pop(name, None)
        with suppress(MissingSecret):
            inputs[name] = masker.unmask(value)
    return inputs


def _with_rendered(scope: Scope, sources: Mapping[str, str]) -> Scope:
    """Adds variables to a scope. One that cannot be rendered is dropped, along with any outer value of that name."""
    variables = {name: value for name, value in scope.env.declared.items() if name not in sources}
    for name, source in sources.items():
        with suppress(TemplateError):
            variables[name] = scope.renderer().text(source, name)
    return Scope(scope.file, scope.workplace, Environment(scope.env.outer, variables), scope.run_names)


@dataclass(eq=False, repr=False, kw_only=True)
class Attachment:
    """Builds the command that opens a call's session.

    The folder and the sandbox come from the record, so an edit of the workflow cannot widen what the CLI may reach.
    """

    call: RecordedCall
    run: RunFolder
    state: RunState
    env: Mapping[str, str]
    masker: Masker
    spawner: Spawner
    cleanup: AsyncExitStack

    async def command(self, extra_args: Sequence[str], terminal: int) -> Command:
        """Returns the command. It raises a Refusal, or a Failure if the sandbox cannot be made."""
        context = await self._context()
        provider = await self._installed_provider(context)
        inside = self._as_the_cli_sees(context, provider)
        argv = interactive_argv(provider, self.call.argv, self.call.session_id, extra_args)
        command = Command(self.masker.unmask(argv), inside.cwd, inside.env, terminal=terminal)
        if inside.sandbox is None:
            return taking_terminal(command)

        terminal_env = {name: self.env[name] for name in _TERMINAL_VARIABLES if name in self.env}
        command = replace(command, env={**terminal_env, **command.env})
        sandbox, command = with_program(inside.sandbox, command)
        self.cleanup.callback(self._mask_new_turns)
        if provider.cli_home and provider.trust_file:
            sandbox = self._with_copy_of(provider.cli_home(context.env).folder / provider.trust_file, sandbox)
        return sandbox.wrap(command)

    def _mask_new_turns(self) -> None:
        """Adds the person's new turns to the session's masked copy, which is what an export carries."""
        add_logins(self.masker, self.env)
        update_masked_copies(self.run.sessions, self.call.agent, self.call.session_id, self.masker)

    async def _installed_provider(self, context: PrepareContext) -> Provider:
        """Returns the provider that suits the installed release of the call's CLI."""
        provider = CLIS[self.call.agent]
        has_image = context.sandbox and not context.sandbox.backend.system
        if not (has_image or shutil.which(provider.program, path=context.env.get("PATH"))):
            raise MissingProgramError(f"{provider.program} is not on PATH; {provider.install}")
        inside = self._as_the_cli_sees(context, provider)
        try:
            return await as_installed(provider, inside.cwd, inside.env, self.spawner, inside.sandbox)
        except UnsupportedVersion as error:
            raise MissingProgramError(str(error)) from None

    def _as_the_cli_sees(self, context: PrepareContext, provider: Provider) -> PrepareContext:
        """Returns the context with the CLI's settings, login and sessions added to its sandbox, if it has one."""
        if not context.sandbox:
            return context
        models = (word.removeprefix("--model=") for word in self.call.argv if word.startswith("--model="))
        return in_sandbox(context, provider, next(models, None))

    def _with_copy_of(self, settings: Path, sandbox: Sandbox) -> Sandbox:
        """Gives the sandbox a copy of a settings file that the CLI may change, so that the user's own stays as it is.

        The CLI saves by renaming, so the copy needs a whole folder.
        """
        scratch = Path(self.cleanup.enter_context(TemporaryDirectory(prefix="sandrun-", ignore_cleanup_errors=True)))
        login_mounts = sandbox.login.mounts if sandbox.login else ()
        for mount in login_mounts:
            if mount.source and mount.target == settings.parent:  # The copy of its login has such a folder already.
                scratch = mount.source
                scratch.mkdir(parents=True)
        if settings.is_file():
            shutil.copyfile(settings, scratch / settings.name)
        others = tuple(mount for mount in sandbox.mounts if mount.target != settings)
        return replace(sandbox, mounts=(*others, Mount(settings.parent, scratch, writable=True)))

    async def _context(self) -> PrepareContext:
        """Makes again the context in which the call was prepared."""
        call = self.call
        run = self.run
        variables = _declared_variables(call, run, self.state, self.env, self.masker)
        cwd = Path(self.masker.unmask(call.cwd))
        worktree = self._worktree_around(cwd)
        if not (call.is_sandboxed or cwd.is_dir()):  # In a sandbox, it may be a mount's target.
            raise UsageError(f"`{call.path}` ran in {cwd}, which is gone")
        outer = self.env
        worktree_variables: Mapping[str, str] = {}
        if worktree:
            outer = without_repository(self.env)
            worktree_variables = await self._variables_of(worktree, {**outer, **variables})
        sandbox = None
        if call.is_sandboxed:
            sandbox = (await self._sandbox()).for_work_in(cwd, run.artifacts)
        if sandbox:
            worktree_variables = sandbox.suitable(worktree_variables)
        declared = {**declared_env(variables, worktree_variables), "SANDRUN_ARTIFACTS": str(run.artifacts)}
        return PrepareContext(
            render=Renderer(Templates([]), {}),
            cwd=cwd,
            env={**outer, **declared},
            run_folder=run,
            folder=call.folder,
            sandbox=sandbox,
            declared=declared,
        )

    async def _variables_of(self, worktree: Worktree, env: Mapping[str, str]) -> dict[str, str]:
        """Returns the variables that make git's hooks and Python work in a worktree."""
        hooks = await find_hooks(Git(self.spawner), worktree.repository)
        git_settings = env.get("GIT_CONFIG_PARAMETERS", "")
        if worktree.is_sandboxed:
            git_settings = ""
            env = self.env
        variables = hook_variables(hooks, worktree.folder, git_settings)
        if support_folder(worktree.folder).is_dir():
            variables |= python_variables(worktree, env)
        return variables

    def _worktree_around(self, cwd: Path) -> Worktree | None:
        for folder, record in self.state.worktrees.by_folder.items():
            if cwd.is_relative_to(folder):
                if record.is_kept:
                    return record.worktree
                work = f"its commits are on {self.state.worktrees.branch_with_work(record)}"
                raise UsageError(f"`{self.call.path}` ran in the worktree {folder}, which is gone; {work}")
        return None

    async def _sandbox(self) -> Sandbox:
        """Makes the call's sandbox again, from the recipe in its folder of logs."""
        call = self.call
        backends = Backends(self.spawner, self.run.home, self.run.id)
        try:
            recipe = Recipe.from_json(self.masker.unmask((call.folder / Recipe.FILE).read_text()), backends)
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            fault = f"`{call.path}` ran in a sandbox that the record does not describe"
            raise RecordAccessError(f"{fault}, and its session is never opened outside one") from None
        if not (self.run.sessions / call.agent).is_dir():
            raise RecordAccessError(f"the session of `{call.path}` was kept in {self.run.sessions}, and is gone")
        if not recipe.folder.is_dir():
            raise UsageError(f"`{call.path}` ran in {recipe.folder}, which is gone")
        backend = recipe.declared.backend
        if not shutil.which(backend.program):
            raise MissingProgramError(f"the sandbox of `{call.path}` needs {backend.program}; {backend.install}")
        for mount in recipe.declared.mounts:
            require_mountable(mount.source or mount.target, Path(self.state.created.directory))
        confinement = Confinement(self.spawner, self.run.home, recipe.own_files, recipe.settings_folders, backends)
        self.cleanup.push_async_callback(confinement.stop)
        if recipe.hooks:
            confinement.hooks[recipe.folder] = recipe.hooks
        return await confinement.for_node(recipe.declared, recipe.folder, recipe.branch)
