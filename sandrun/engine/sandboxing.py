"""`sandbox`: from what a workflow declares to the sandbox that one command or agent runs in.

The sandbox's own code is reached only through `attempt.confinement`, so a run without a sandbox loads none of it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from sandrun.engine.context import AttemptContext
from sandrun.engine.scope import Scope
from sandrun.errors import Failure
from sandrun.events import HostBlocked
from sandrun.git.calls import GIT_SECONDS, Git
from sandrun.records.recorder import Recorder
from sandrun.text import some
from sandrun.workflow.graph import GraphNode, container_declared_by

if TYPE_CHECKING:
    from sandrun.sandbox.spec import Sandbox

_MOST_RECORDED_HOSTS = 20


def with_sandbox(attempt: AttemptContext, node: GraphNode, scope: Scope) -> Scope:
    """Returns `scope` under the node's `sandbox`, which replaces one from further out."""
    settings = node.spec.sandbox
    if settings is None:
        return scope
    if not settings:  # `sandbox: false`
        return replace(scope, sandbox=None)
    assert attempt.confinement
    render = None if attempt.is_rehearsal else attempt.renderer(node, scope)
    sandbox = attempt.confinement.declared_sandbox(settings, container_declared_by(node), render, attempt.directory)
    return replace(scope, sandbox=sandbox)


async def sandbox_for(attempt: AttemptContext, scope: Scope) -> "Sandbox | None":
    """Builds the sandbox for a node's program, if it has one."""
    if scope.sandbox is None or attempt.confinement is None:
        return None
    folder, branch = _writable_folder_and_branch(attempt, scope)
    sandbox = await attempt.confinement.for_node(scope.sandbox, folder, branch)
    sandbox = replace(sandbox, on_secret=lambda token: attempt.recorder.masker.add_found([("login.token", token)]))
    return sandbox.for_work_in(scope.cwd, attempt.recorder.folder.artifacts)


def _writable_folder_and_branch(attempt: AttemptContext, scope: Scope) -> tuple[Path, str | None]:
    """The folder does not follow `cwd`, which a value or an earlier sandbox's link could point anywhere."""
    if scope.worktree:
        return Path(scope.worktree.folder), scope.worktree.branch
    return attempt.directory, None


def record_sandbox(attempt: AttemptContext, scope: Scope, call_folder: str) -> None:
    """Keeps what `sandrun attach` needs to build an agent's sandbox again."""
    if scope.sandbox is None or attempt.confinement is None:
        return
    folder, branch = _writable_folder_and_branch(attempt, scope)
    recipe = attempt.confinement.recipe(scope.sandbox, folder, branch)
    recorder = attempt.recorder
    recorder.write_masked(f"{call_folder}/{recipe.FILE}", [recorder.masker.mask_text(recipe.as_json()), "\n"])


class BlockedHosts:
    """Records the hosts that a sandbox's proxy refuses, and names them in a failure that follows."""

    def __init__(self, recorder: Recorder, client: str) -> None:
        """`client` names whoever makes the requests, such as a node."""
        self._recorder = recorder
        self._client = client
        self._hosts: list[str] = []

    def watch(self, sandbox: "Sandbox") -> "Sandbox":
        return replace(sandbox, on_blocked=self._record)

    def _record(self, host: str, reason: str) -> None:
        if host not in self._hosts and len(self._hosts) < _MOST_RECORDED_HOSTS:
            self._hosts.append(host)
            self._recorder.emit(HostBlocked(host=host, reason=reason, by=self._client))

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Adds advice to a failure. It comes first, as a CLI takes the proxy's 403 for a bad key and blames that."""
        try:
            yield
        except Failure as failure:
            if self._hosts:
                hint = f"the sandbox blocked {some(self._hosts)}; add what is needed to `sandbox.network`"
                if failure.info.hint:
                    hint += f"\n{failure.info.hint}"
                failure.info = replace(failure.info, hint=hint)
            raise


def git_for(attempt: AttemptContext, scope: Scope, branch: str, seconds: float | None, blocked: BlockedHosts) -> Git:
    """Returns the git for a worktree's steps. Its hooks get the mounts and network of its nodes' sandbox."""
    git = replace(
        attempt.git, seconds=seconds or GIT_SECONDS, env=scope.env.declared, notes=attempt.recorder.folder.git_notes
    )
    confinement = attempt.confinement
    if confinement is None:
        return git
    return confinement.git_for_worktree(git, branch, blocked.watch(scope.sandbox or confinement.bare_sandbox()))
