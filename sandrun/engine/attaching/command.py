"""The command that opens a recorded call's session, in the folder and the sandbox that the call had."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from sandrun.engine.attaching.recorded_call import RecordedCall
from sandrun.engine.attaching.variables import declared_variables
from sandrun.engine.layers.sandboxing import for_work_in, require_mountable
from sandrun.engine.scope import declared_env
from sandrun.errors import MissingProgramError, RecordAccessError, UsageError
from sandrun.events import Worktree
from sandrun.git.calls import Git, without_repository
from sandrun.git.hooks import find_hooks, hook_variables
from sandrun.git.python_environments import python_variables, support_folder
from sandrun.light_dataclasses import keyword_dataclass
from sandrun.masking import Masker
from sandrun.nodes.agent.cli_version import UnsupportedVersion, as_installed
from sandrun.nodes.agent.in_sandbox import in_sandbox
from sandrun.nodes.contexts import PrepareContext
from sandrun.process.spawn import Command, Spawner
from sandrun.process.terminal import taking_terminal
from sandrun.providers.base import Provider
from sandrun.providers.interactive import TRUST_FILES, interactive_argv
from sandrun.providers.registry import CLIS
from sandrun.records.state import RunState
from sandrun.records.store import RunFolder
from sandrun.sandbox.backends import Backends
from sandrun.sandbox.confinement import Confinement
from sandrun.sandbox.programs import with_program
from sandrun.sandbox.recipe import RECIPE_FILE, Recipe
from sandrun.sandbox.spec import Mount, Sandbox
from sandrun.workflow.templates import Renderer, Templates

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
