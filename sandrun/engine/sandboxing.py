"""`sandbox`: from what a workflow declares to the sandbox that one command or agent runs in.

`leaf.py` imports this only for a leaf in a sandbox, so a run with no sandbox and no worktree loads none of it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from sandrun.engine.context import AttemptContext
from sandrun.engine.execution import NodeExecution
from sandrun.engine.scope import Scope
from sandrun.errors import AgentError, CommandError, Failure
from sandrun.events import HostBlocked
from sandrun.execution_id import with_labels
from sandrun.git.calls import GIT_SECONDS, Git
from sandrun.nodes.leaf import Briefing, PrepareContext
from sandrun.records.recorder import Recorder
from sandrun.text import some

if TYPE_CHECKING:
    from sandrun.sandbox.spec import Sandbox

_MOST_RECORDED_HOSTS = 20
_SANDBOX_HINT = "it ran in a sandbox, which shows only `sandbox.mounts` and `env`, and commits only in a `worktree`"


class LeafSandbox:
    """The sandbox of one command or agent. `scope` has the node's own `cwd`."""

    def __init__(self, execution: NodeExecution, scope: Scope) -> None:
        declared = scope.workplace.sandbox
        confinement = execution.attempt.confinement
        assert declared and confinement
        self._recorder = execution.attempt.recorder
        self._cwd = scope.workplace.cwd
        self._declared = declared
        self._confinement = confinement
        self.blocked_hosts = BlockedHosts(self._recorder, with_labels(execution.path, execution.id.labels))
        # The writable folder does not follow `cwd`, which a value or an earlier sandbox's link could point anywhere.
        self._writable = execution.attempt.directory
        self._branch = None
        if scope.workplace.worktree:
            self._writable = Path(scope.workplace.worktree.folder)
            self._branch = scope.workplace.worktree.branch

    async def build(self, briefing: Briefing) -> "Sandbox":
        """Builds the sandbox for one program. It shows the scripts that the briefing names."""
        run_folder = self._recorder.folder
        sandbox = await self._confinement.for_node(self._declared, self._writable, self._branch)
        sandbox = replace(sandbox, on_secret=self._mask_login)
        sandbox = sandbox.for_work_in(self._cwd, run_folder.artifacts)
        run_folder.make_side_folder(run_folder.sessions)
        if briefing.scripts:
            sandbox = sandbox.showing(*(script.parent for script in briefing.scripts))
        return self.blocked_hosts.watch(sandbox)

    def _mask_login(self, token: str) -> None:
        self._recorder.masker.add_found([("login.token", token)])

    def record(self, call_folder: str) -> None:
        """Keeps what `sandrun attach` needs to build an agent's sandbox again."""
        recipe = self._confinement.recipe(self._declared, self._writable, self._branch)
        masked = self._recorder.masker.mask_text(recipe.as_json())
        self._recorder.write_masked(f"{call_folder}/{recipe.FILE}", [masked, "\n"])

    def add_hint(self, error: Failure, context: PrepareContext) -> None:
        """Adds a hint on what the sandbox hides, as a program that fails there has often only missed that."""
        if not (context.sandbox and isinstance(error, CommandError | AgentError)):
            return
        said = f"{error}\n{error.info.detail or ''}"
        search_path = context.env.get("PATH", "")
        error.fill_in(hint=self._confinement.missing_mount_hint(context.sandbox, said, context.cwd, search_path))
        if isinstance(error, CommandError):
            error.fill_in(hint=_SANDBOX_HINT)  # This counts only if there is no better hint.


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
        """Puts the blocked hosts first in a failure's hint, as a CLI mistakes the proxy's 403 for a bad key."""
        try:
            yield
        except Failure as failure:
            if self._hosts:
                failure.add_hint(f"the sandbox blocked {some(self._hosts)}; add what is needed to `sandbox.network`")
            raise


def git_for(attempt: AttemptContext, scope: Scope, branch: str, seconds: float | None, blocked: BlockedHosts) -> Git:
    """Returns the git for a worktree's steps. Its hooks get the mounts and network of its nodes' sandbox."""
    git = replace(
        attempt.trees.git,
        seconds=seconds or GIT_SECONDS,
        env=scope.env.declared,
        notes=attempt.recorder.folder.git_recovery,
    )
    confinement = attempt.confinement
    if confinement is None:
        return git
    sandbox = scope.workplace.sandbox or confinement.bare_sandbox()
    return confinement.git_for_worktree(git, branch, blocked.watch(sandbox))
