"""Finds the agent call that a name means, and reads what it was given."""

import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from sandrun.engine.layers.sandboxing import for_work_in, require_mountable
from sandrun.engine.planning.preflight import load_checked
from sandrun.engine.planning.secrets import add_declared_secrets, add_env_secrets
from sandrun.engine.resuming.definitions import Definitions
from sandrun.engine.scope import FileScope, Scope, declared_env
from sandrun.errors import MissingProgramError, RecordAccessError, Refusal, TemplateError, UsageError
from sandrun.events import Worktree
from sandrun.git.calls import Git, without_repository
from sandrun.git.hooks import find_hooks, hook_variables
from sandrun.git.python_environments import python_variables, support_folder
from sandrun.light_dataclasses import keyword_dataclass
from sandrun.masking import Masker, MissingSecret
from sandrun.nodes.agent.cli_version import UnsupportedVersion, as_installed
from sandrun.nodes.agent.in_sandbox import in_sandbox
from sandrun.nodes.contexts import PrepareContext
from sandrun.nodes.urls import origin_if_url, origin_of
from sandrun.process.spawn import Command, Spawner
from sandrun.process.terminal import taking_terminal
from sandrun.providers.base import Provider
from sandrun.providers.interactive import TRUST_FILES, interactive_argv
from sandrun.providers.registry import CLIS
from sandrun.records.files import read_given
from sandrun.records.imports import read_import_note
from sandrun.records.state import ExecutionRecord, RunState
from sandrun.records.store import RunFolder
from sandrun.sandbox.backends import Backends
from sandrun.sandbox.confinement import Confinement
from sandrun.sandbox.programs import with_program
from sandrun.sandbox.recipe import RECIPE_FILE, Recipe
from sandrun.sandbox.spec import Mount, Sandbox
from sandrun.text import some, suggest
from sandrun.workflow.options import Overrides
from sandrun.workflow.templates import Renderer, Templates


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


def declared_variables(
    call: RecordedCall, run: RunFolder, state: RunState, env: Mapping[str, str], masker: Masker
) -> dict[str, str]:
    """What the record lacks comes from the workflow file as it is now, or else from `env`. Raises UsageError."""
    from_file = cache(lambda: _as_the_file_says(call, run, state, env, masker))

    def restored(name: str, recorded: str) -> str | None:
        if is_cut := recorded == f"{origin_of(recorded)}/...":
            from_file()  # The host may be a secret that only the file makes known.
        with suppress(MissingSecret):
            recorded = str(masker.unmask(recorded))
            if not is_cut:
                return recorded
        values = (each for each in (from_file().get(name), env.get(name)) if each is not None)
        # An edit must not send the conversation to another host.
        return next((each for each in values if not is_cut or origin_if_url(each) == recorded), None)

    variables = {name: restored(name, recorded) for name, recorded in call.env.items()}
    if missing := [f"{name} ({call.env[name]})" for name, value in variables.items() if value is None]:
        raise UsageError(
            f"`{call.path}` had variables that the record does not keep and the workflow file does not give: "
            f"{', '.join(missing)}; set them in the environment of `sandrun attach`"
        )
    return {name: value for name, value in variables.items() if value is not None}


def _as_the_file_says(
    call: RecordedCall, run: RunFolder, state: RunState, env: Mapping[str, str], masker: Masker
) -> Mapping[str, str]:
    """Those that read only the environment, the run and its recorded inputs."""
    file, started = Path(state.created.file), state.attempts[-1].started
    try:
        loaded = load_checked(file, Overrides(), is_to_run=False) if file.is_file() else None
    except Refusal:
        return {}
    if loaded is None or call.node not in loaded.graph.nodes:
        return {}
    add_env_secrets(masker, loaded, env)
    inputs = {name: each.default for name, each in loaded.workflow.inputs.items() if each.default is not None}
    for name in started.secret_inputs:
        inputs.pop(name, None)
    for name, value in started.inputs.items():
        inputs.pop(name, None)
        with suppress(MissingSecret):
            inputs[name] = masker.unmask(value)
    names = {"id": run.id, "attempt": started.attempt, "artifacts": str(run.artifacts)}
    scope = Scope(FileScope(loaded, inputs, Definitions(loaded)), Path(state.created.directory), env, names)
    scope = _with_rendered(scope, loaded.workflow.env)
    add_declared_secrets(masker, scope)
    for node in loaded.graph.nodes[call.node].lineage[1:]:
        scope = _with_rendered(scope, node.spec.env)
        if node.used:
            used = scope.file.loaded.used[node.name]
            scope = Scope(FileScope(used, {}, scope.file.definitions), scope.cwd, env, names, scope.env)
            scope = _with_rendered(scope, used.workflow.env)
    return scope.env


def _with_rendered(scope: Scope, sources: Mapping[str, str]) -> Scope:
    """A variable that cannot be rendered here does not keep its value from further out."""
    variables = {name: value for name, value in scope.env.items() if name not in sources}
    for name, source in sources.items():
        with suppress(TemplateError):
            variables[name] = scope.renderer().text(source, name)
    return Scope(scope.file, scope.cwd, scope.outer_env, scope.run_names, variables)


_OF_THE_TERMINAL = ("COLORTERM", "TERM_PROGRAM", "TERM_PROGRAM_VERSION")


@keyword_dataclass
class Attachment:
    """All comes from the record, so an edit of the workflow file changes nothing that the CLI may reach."""

    call: RecordedCall
    run: RunFolder
    state: RunState
    env: Mapping[str, str]
    masker: Masker
    spawner: Spawner
    cleanup: AsyncExitStack

    async def command(self, extra_args: Sequence[str], terminal: int) -> Command:
        """Raises a Refusal, or a Failure if the sandbox cannot be made."""
        context, provider = await self._context(), CLIS[self.call.agent]
        has_image = context.sandbox and not context.sandbox.backend.system
        if not (has_image or shutil.which(provider.program, path=context.env.get("PATH"))):
            raise MissingProgramError(f"{provider.program} is not on PATH; {provider.install}")
        seen = self._as_seen(context, provider)
        try:
            provider = await as_installed(provider, seen.cwd, seen.env, self.spawner, seen.sandbox)
        except UnsupportedVersion as error:
            raise MissingProgramError(str(error)) from None
        seen = self._as_seen(context, provider)
        argv = interactive_argv(provider, self.call.argv, self.call.session_id, extra_args)
        command = Command(self.masker.unmask(argv), seen.cwd, seen.env, terminal=terminal)
        if seen.sandbox is None:
            return taking_terminal(command)
        of_terminal = {name: self.env[name] for name in _OF_THE_TERMINAL if name in self.env}
        sandbox, command = with_program(seen.sandbox, replace(command, env={**of_terminal, **command.env}))
        if provider.cli_home and (name := TRUST_FILES.get(provider.program)):
            sandbox = self._with_copy_of(provider.cli_home(context.env).folder / name, sandbox)
        return sandbox.wrap(command)

    def _as_seen(self, context: PrepareContext, provider: Provider) -> PrepareContext:
        models = (word.removeprefix("--model=") for word in self.call.argv if word.startswith("--model="))
        return in_sandbox(context, provider, next(models, None)) if context.sandbox else context

    def _with_copy_of(self, settings: Path, sandbox: Sandbox) -> Sandbox:
        """The CLI saves by renaming, so the copy needs a whole folder. Nothing of that reaches the user's own."""
        scratch = Path(self.cleanup.enter_context(TemporaryDirectory(prefix="sandrun-", ignore_cleanup_errors=True)))
        for mount in sandbox.login.mounts if sandbox.login else ():
            if mount.source and mount.target == settings.parent:  # The copy of its login has such a folder already.
                scratch = mount.source
                scratch.mkdir(parents=True)
        if settings.is_file():
            shutil.copyfile(settings, scratch / settings.name)
        others = tuple(mount for mount in sandbox.mounts if mount.target != settings)
        return replace(sandbox, mounts=(*others, Mount(settings.parent, scratch, writable=True)))

    async def _context(self) -> PrepareContext:
        call, run = self.call, self.run
        variables = declared_variables(call, run, self.state, self.env, self.masker)
        cwd = Path(self.masker.unmask(call.cwd))
        worktree = self._worktree_around(cwd)
        if not (call.is_sandboxed or cwd.is_dir()):  # In a sandbox, it may be a mount's target.
            raise UsageError(f"`{call.path}` ran in {cwd}, which is gone")
        outer = without_repository(self.env) if worktree else self.env
        of_worktree = await self._variables_of(worktree, {**outer, **variables}) if worktree else {}
        sandbox = for_work_in(await self._sandbox(), cwd, run.artifacts) if call.is_sandboxed else None
        if sandbox:
            of_worktree = sandbox.suitable(of_worktree)
        declared = {**declared_env(variables, of_worktree), "SANDRUN_ARTIFACTS": str(run.artifacts)}
        return PrepareContext(
            render=Renderer(Templates([]), {}),
            cwd=cwd,
            env={**outer, **declared},
            artifacts=run.artifacts,
            folder=call.folder,
            sandbox=sandbox,
            declared=declared,
            sessions=run.sessions,
        )

    async def _variables_of(self, worktree: Worktree, env: Mapping[str, str]) -> dict[str, str]:
        hooks = await find_hooks(Git(self.spawner), worktree.repository)
        settings = "" if worktree.is_sandboxed else env.get("GIT_CONFIG_PARAMETERS", "")
        env = self.env if worktree.is_sandboxed else env
        for_python = python_variables(worktree, env) if support_folder(worktree.folder).is_dir() else {}
        return hook_variables(hooks, worktree.folder, settings) | for_python

    def _worktree_around(self, cwd: Path) -> Worktree | None:
        for folder, record in self.state.worktrees.by_folder.items():
            if cwd.is_relative_to(folder):
                if record.is_kept:
                    return record.worktree
                work = f"its commits are on {self.state.worktrees.branch_with_work(record)}"
                raise UsageError(f"`{self.call.path}` ran in the worktree {folder}, which is gone; {work}")
        return None

    async def _sandbox(self) -> Sandbox:
        call, directory = self.call, Path(self.state.created.directory)
        backends = Backends(self.spawner, self.run.home, self.run.id)
        try:
            recipe = Recipe.from_json(self.masker.unmask((call.folder / RECIPE_FILE).read_text()), backends)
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
            require_mountable(mount.source or mount.target, directory)
        confinement = Confinement(self.spawner, self.run.home, recipe.own_files, recipe.settings_folders, backends)
        self.cleanup.push_async_callback(confinement.stop)
        if recipe.hooks:
            confinement.hooks[recipe.folder] = recipe.hooks
        return await confinement.for_node(recipe.declared, recipe.folder, recipe.branch)
