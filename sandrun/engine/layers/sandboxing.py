"""`sandbox`: from what a workflow declares to the sandbox that one command or agent runs in."""

import os
from dataclasses import replace
from pathlib import Path

from sandrun.engine.context import AttemptContext
from sandrun.engine.layers.blocked_hosts import BlockedHosts
from sandrun.engine.planning.images import container_declared_by
from sandrun.engine.scope import Scope
from sandrun.errors import SandboxError
from sandrun.git.calls import GIT_SECONDS, Git
from sandrun.sandbox.backends import BUBBLEWRAP
from sandrun.sandbox.confinement import ConfinedGit
from sandrun.sandbox.recipe import RECIPE_FILE, Recipe
from sandrun.sandbox.spec import Backend, Mount, Sandbox, bind_mounts
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.options import MountSettings, SandboxSettings
from sandrun.workflow.templates import Renderer


def with_sandbox(attempt: AttemptContext, node: GraphNode, scope: Scope) -> Scope:
    """`scope` under the `sandbox` of `node`. It replaces one from further out."""
    settings = node.spec.sandbox
    if settings is None:
        return scope
    if not settings:
        return replace(scope, sandbox=None)
    assert attempt.confinement
    container = container_declared_by(node)
    backend = attempt.confinement.backends.container(container) if container else BUBBLEWRAP
    return replace(scope, sandbox=_declared(backend, settings, attempt.renderer(node, scope), attempt))


def _declared(backend: Backend, settings: SandboxSettings, render: Renderer, attempt: AttemptContext) -> Sandbox:
    declared = () if attempt.is_rehearsal else settings.mounts
    mounts = tuple(filter(None, (_mount(each, render, attempt.directory) for each in declared)))
    hosts = tuple(settings.network) if isinstance(settings.network, list) else None
    return Sandbox(backend, mounts, network=settings.network is True, hosts=hosts)


def _mount(declared: MountSettings, render: Renderer, directory: Path) -> Mount | None:
    def path_of(source: str) -> Path:
        text = render.text(source, "sandbox.mounts")
        if not text or "\0" in text:
            raise SandboxError(f"`sandbox.mounts`: `{source}` gives no path", retryable=False)
        return Path(os.path.normpath(directory / (os.path.expanduser(text) if source.startswith("~") else text)))

    if not (path := path_of(declared.path)).exists() and declared.optional:
        return None
    require_mountable(path, directory)
    return Mount(path_of(declared.target) if declared.target else path, path, declared.writable)


def require_mountable(path: Path, directory: Path) -> None:
    if not path.exists():
        raise SandboxError(f"`sandbox.mounts`: {path} does not exist")
    if path.is_relative_to(directory) and not path.resolve().is_relative_to(directory):
        message = f"{path} leads out of the project by a link, which a sandbox may have made; name its real place"
        raise SandboxError(f"`sandbox.mounts`: {message}", retryable=False)


async def sandbox_for(attempt: AttemptContext, scope: Scope) -> Sandbox | None:
    """What is writable does not follow `cwd`, which a value or an earlier sandbox's link could point anywhere."""
    if scope.sandbox is None or attempt.confinement is None:
        return None
    sandbox = await attempt.confinement.for_node(scope.sandbox, *_folder_and_branch(attempt, scope))
    sandbox = replace(sandbox, on_secret=lambda token: attempt.recorder.masker.add_found([("login.token", token)]))
    return for_work_in(sandbox, scope.cwd, attempt.recorder.folder.artifacts)


def _folder_and_branch(attempt: AttemptContext, scope: Scope) -> tuple[Path, str | None]:
    return (Path(scope.worktree.folder), scope.worktree.branch) if scope.worktree else (attempt.directory, None)


def for_work_in(sandbox: Sandbox, cwd: Path, artifacts: Path) -> Sandbox:
    sandbox = sandbox.plus(bind_mounts(artifacts, writable=True))
    if not sandbox.shows(cwd):
        raise SandboxError(f"`cwd` is {cwd}, outside the sandbox; add it to `sandbox.mounts`", retryable=False)
    if not sandbox.on_host(cwd).is_dir():
        raise SandboxError(f"the working directory {cwd} does not exist")
    return sandbox


def record_sandbox(attempt: AttemptContext, scope: Scope, call_folder: str) -> None:
    """Keeps what `sandrun attach` needs to build an agent's sandbox again."""
    if scope.sandbox is None or attempt.confinement is None:
        return
    folder, branch = _folder_and_branch(attempt, scope)
    recipe = Recipe(
        declared=scope.sandbox,
        folder=folder,
        branch=branch,
        hooks=attempt.confinement.hooks.get(folder),
        container=attempt.confinement.backends.pinned(scope.sandbox.backend),
        own_files=attempt.confinement.own_files,
        settings_folders=list(attempt.loaded.settings_folders),
    )
    recorder = attempt.recorder
    recorder.write_masked(f"{call_folder}/{RECIPE_FILE}", [recorder.masker.mask_text(recipe.as_json()), "\n"])


def git_for(attempt: AttemptContext, scope: Scope, branch: str, seconds: float | None, blocked: BlockedHosts) -> Git:
    """For a worktree's steps. Its hooks get the mounts and network of the sandbox that its nodes have."""
    git = replace(attempt.git, seconds=seconds or GIT_SECONDS, env=scope.env, notes=attempt.recorder.folder.git_notes)
    if not isinstance(git, ConfinedGit):
        return git
    return replace(git, branch=branch, base=blocked.watch(scope.sandbox or git.base))
