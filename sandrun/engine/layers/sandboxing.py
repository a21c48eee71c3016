"""`sandbox`: from what a workflow declares to the sandbox that one command or agent runs in."""

import os
from dataclasses import replace
from pathlib import Path

from sandrun.engine.context import AttemptContext
from sandrun.engine.scope import Scope
from sandrun.errors import SandboxError
from sandrun.git.calls import GIT_SECONDS, Git
from sandrun.sandbox.confinement import BACKENDS, ConfinedGit
from sandrun.sandbox.spec import Mount, Sandbox, bind_mounts
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.options import MountSettings, SandboxSettings
from sandrun.workflow.templates import Renderer


def with_sandbox(attempt: AttemptContext, node: GraphNode, scope: Scope) -> Scope:
    """`scope` under the `sandbox` of `node`. It replaces one from further out."""
    settings = node.spec.sandbox
    if settings is None:
        return scope
    return replace(scope, sandbox=_declared(settings, attempt.renderer(node, scope), attempt) if settings else None)


def _declared(settings: SandboxSettings, render: Renderer, attempt: AttemptContext) -> Sandbox:
    mounts = () if attempt.is_rehearsal else tuple(_mount(each, render, attempt.directory) for each in settings.mounts)
    return Sandbox(BACKENDS[settings.type], mounts, settings.network)


def _mount(declared: MountSettings, render: Renderer, directory: Path) -> Mount:
    def path_of(source: str) -> Path:
        text = render.text(source, "sandbox.mounts")
        if not text or "\0" in text:
            raise SandboxError(f"`sandbox.mounts`: `{source}` gives no path", retryable=False)
        return Path(os.path.normpath(directory / (os.path.expanduser(text) if source.startswith("~") else text)))

    path = path_of(declared.path)
    if not path.exists():
        raise SandboxError(f"`sandbox.mounts`: {path} does not exist")
    if path.is_relative_to(directory) and not path.resolve().is_relative_to(directory):
        message = f"{path} leads out of the project by a link, which a sandbox may have made; name its real place"
        raise SandboxError(f"`sandbox.mounts`: {message}", retryable=False)
    return Mount(path_of(declared.target) if declared.target else path, path, declared.writable)


async def sandbox_for(attempt: AttemptContext, scope: Scope) -> Sandbox | None:
    """What is writable does not follow `cwd`, which a value or an earlier sandbox's link could point anywhere."""
    if scope.sandbox is None or attempt.confinement is None:
        return None
    worktree = scope.worktree
    folder = Path(worktree.folder) if worktree else attempt.directory
    sandbox = await attempt.confinement.for_node(scope.sandbox, folder, worktree.branch if worktree else None)
    sandbox = sandbox.plus(bind_mounts(attempt.recorder.folder.artifacts, writable=True))
    if not sandbox.shows(scope.cwd):
        raise SandboxError(f"`cwd` is {scope.cwd}, outside the sandbox; add it to `sandbox.mounts`", retryable=False)
    if not sandbox.on_host(scope.cwd).is_dir():
        raise SandboxError(f"the working directory {scope.cwd} does not exist")
    return sandbox


def git_for(attempt: AttemptContext, scope: Scope, branch: str, seconds: float | None) -> Git:
    """For a worktree's steps. Its hooks get the mounts and network of the sandbox that its nodes have."""
    git = replace(attempt.git, seconds=seconds or GIT_SECONDS, env=scope.env, notes=attempt.recorder.folder.git_notes)
    if not isinstance(git, ConfinedGit):
        return git
    return replace(git, branch=branch, base=scope.sandbox or git.base)
