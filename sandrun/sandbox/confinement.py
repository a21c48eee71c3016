"""Builds the sandbox around a node's working folder, and around sandrun's own git calls on what a sandbox wrote."""

import os
from collections.abc import Iterable
from dataclasses import field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from sandrun.errors import SandboxError
from sandrun.git.calls import Access, Git
from sandrun.git.layout import Layout, repository_of
from sandrun.git.python_environments import support_folder
from sandrun.light_dataclasses import keyword_dataclass
from sandrun.process.spawn import Command, Spawner
from sandrun.sandbox import git_mounts
from sandrun.sandbox.backends import BUBBLEWRAP, Backends
from sandrun.sandbox.bubblewrap import BEHIND_PROXY
from sandrun.sandbox.installations import is_within, link_chain
from sandrun.sandbox.missing_programs import missing_mount_hint
from sandrun.sandbox.settings_folders import SettingsFolders
from sandrun.sandbox.spec import Mount, Sandbox, bind_mounts, home, tmpfs
from sandrun.sandbox.toolchains import Toolchains
from sandrun.text import canonical_path

if TYPE_CHECKING:
    from sandrun.sandbox.own_branch import OwnBranch

_MOVE_NO_BRANCH = {"read-tree", "update-index", "checkout-index", "merge-tree"}


class Confinement:
    """Adds to a declared sandbox what a folder and its repository need, and starts and stops the back ends."""

    def __init__(
        self,
        spawner: Spawner,
        records: Path,
        own_files: Iterable[Path] = (),
        settings_folders: Iterable[Path] = (),
        backends: Backends | None = None,
    ) -> None:
        """`own_files` are those that the next attempt obeys, such as the workflow."""
        self._spawner, self._records = spawner, records
        self.backends = backends or Backends(spawner, records)
        self.own_files = list(own_files)
        self._settings_folders = SettingsFolders(read_only := list(settings_folders))
        # Nothing can be mounted over a link, so one is safe only in a folder that is read-only inside.
        self._own_links = [link for link in _links_to(self.own_files) if link.parent not in read_only]
        self._toolchains = Toolchains(records)
        self._settings: dict[Path, git_mounts.GitSettings] = {}
        self._branches: dict[tuple[Path, Path], OwnBranch] = {}
        self.hooks: dict[Path, Path] = {}
        """For each worktree, the folder of its hooks if that lies outside it."""

    async def for_node(self, base: Sandbox, folder: Path, branch: str | None) -> Sandbox:
        """`folder` is writable. With a `branch`, it is a worktree of the run's, in which commits can be made."""
        if home().is_relative_to(folder):
            fix = "start the run in the project's own folder"
            raise SandboxError(f"the sandbox cannot hide the home folder, as {folder} holds it; {fix}", retryable=False)
        if is_within(folder, self.own_files):
            message = f"`sandbox.build` may copy all of {folder}, so a sandbox there could use the build's network"
            fix = "name the files in COPY, give the Containerfile a folder of its own, or build it and give `image`"
            raise SandboxError(message, hint=fix, retryable=False)
        if link := next((each for each in self._own_links if each.is_relative_to(folder)), None):
            message = f"a sandbox could point the link {link} elsewhere, and the next attempt would obey that"
            raise SandboxError(message, hint=f"name its real place, {os.path.realpath(link)}", retryable=False)
        sandbox = replace(base, mounts=(*bind_mounts(folder, writable=True), *base.mounts))
        controls = self.own_files
        tree = Path(repository_of(folder) or "/")
        if not home().is_relative_to(tree) and (layout := git_mounts.trusted_layout(tree, self._records)):
            settings = await self._settings_of(tree)
            data = git_mounts.for_committing(tree, layout) if branch else git_mounts.for_reading(tree, layout)
            around = bind_mounts(tree) if tree != folder else []
            sandbox = replace(sandbox, mounts=(*around, *sandbox.mounts))
            sandbox = self._with_branch(self._with_git(sandbox, tree, layout, data, settings), tree, layout, branch)
            controls = [*controls, *settings.controls, layout.common]
        writable = [*bind_mounts(folder, writable=True), *base.mounts]
        self._toolchains.note_writable([*writable, *git_mounts.unguarded_git_data(writable, sandbox.mounts)])
        for_settings = self._settings_folders.mounts(writable, tree if branch else None)
        # The writable folders above a settings folder must not open up a read-only one.
        for_settings = (each for each in for_settings if not (each.writable and is_within(each.target, controls)))
        sandbox = sandbox.plus(for_settings)
        sandbox = sandbox.plus(git_mounts.protected([*controls, self._records], folder))
        sandbox = self._toolchains.added_to(sandbox)
        if sandbox.shows(self._records):
            sandbox = sandbox.plus([tmpfs(self._records)])
        return await self._started(sandbox)

    async def for_git(
        self, base: Sandbox, tree: Path, access: Access, branch: str | None, *, moves_branch: bool = False
    ) -> Sandbox:
        sandbox = replace(base, backend=await self.backends.for_git()).plus(
            bind_mounts(tree, writable=access != "read")
        )
        if layout := git_mounts.trusted_layout(tree, self._records):
            settings = await self._settings_of(tree)
            if access == "update":
                data = [*bind_mounts(tree / ".git"), *git_mounts.for_updating(layout)]
            elif access == "commit" and branch:
                data = git_mounts.for_committing(tree, layout)
            else:
                data = git_mounts.for_reading(tree, layout)
            sandbox = self._with_git(sandbox, tree, layout, data, settings)
            sandbox = self._with_branch(sandbox, tree, layout, branch if moves_branch else None)
        self._toolchains.note_writable(base.mounts)
        return await self._started(self._toolchains.added_to(sandbox))

    def _with_git(
        self, sandbox: Sandbox, tree: Path, layout: Layout, data: list[Mount], settings: git_mounts.GitSettings
    ) -> Sandbox:
        """With git's `data`, the user's settings, and what a worktree needs from outside itself."""
        hooks = git_mounts.for_hooks(self.hooks[tree]) if tree in self.hooks else []
        python = bind_mounts(support_folder(tree)) if tree.is_relative_to(self._records) else []
        sandbox = sandbox.plus([*data, *bind_mounts(*settings.files), *hooks, *python], settings.env)
        return git_mounts.with_borrowed_objects(sandbox, layout, self._records)

    def _with_branch(self, sandbox: Sandbox, tree: Path, layout: Layout, branch: str | None) -> Sandbox:
        """It can move `branch`. Without one it only sees, in a run's worktree, what other sandboxes have committed."""
        if not (branch or tree.parent.parent == self._records / "worktrees"):
            return sandbox
        if (key := (tree, layout.own)) not in self._branches:
            from sandrun.sandbox.own_branch import OwnBranch  # Only a sandbox in a worktree needs it.

            self._branches[key] = OwnBranch(
                Git(self._spawner), _GitOnCopy(self._spawner, confinement=self), tree, layout
            )
        own = self._branches[key]
        return replace(sandbox.plus(own.mounts(branch) if branch else ()), around=partial(own.kept_in_step, branch))

    async def _settings_of(self, tree: Path) -> git_mounts.GitSettings:
        if tree not in self._settings:
            self._settings[tree] = await git_mounts.read_settings(Git(self._spawner), tree)
        return self._settings[tree]

    def forget(self, tree: Path) -> None:
        """Its files have changed, and its hooks with them."""
        self._settings.pop(tree, None)

    async def _started(self, sandbox: Sandbox) -> Sandbox:
        await self.backends.start(sandbox.backend)
        if sandbox.hosts is not None:
            await self.backends.start(BEHIND_PROXY)
        return sandbox

    async def stop(self) -> None:
        self._settings_folders.release()
        await self.backends.stop()


def _links_to(files: Iterable[Path]) -> list[Path]:
    steps = {step for file in set(files) for name in link_chain(file) for step in (name, *name.parents)}
    return sorted(map(canonical_path, filter(os.path.islink, steps)))


@keyword_dataclass
class ConfinedGit(Git):
    """git runs hooks, filters and the config of nested repositories, so it gets no more rights than their author."""

    confinement: Confinement
    base: Sandbox = field(default_factory=lambda: Sandbox(BUBBLEWRAP))
    branch: str | None = None

    async def _confined(self, command: Command, access: Access) -> Command:
        if access == "bookkeeping":
            return command
        moves = access == "commit" and _MOVE_NO_BRANCH.isdisjoint(command.argv)
        sandbox = await self.confinement.for_git(self.base, command.cwd, access, self.branch, moves_branch=moves)
        private = [self.store.objects] if self.store else []
        if self.index:
            private.append(self.index.parent)
        sandbox = sandbox.plus(bind_mounts(*dict.fromkeys(private), writable=self.index is not None))
        return sandbox.wrap(replace(command, env={**sandbox.variables, **self.env, **self.private_variables}))

    async def _confinement_hint(self, command: Command, access: Access, said: str) -> str | None:
        if access == "bookkeeping":
            return None
        sandbox = await self.confinement.for_git(self.base, command.cwd, access, self.branch)
        hint = missing_mount_hint(sandbox, said, command.cwd, command.env.get("PATH", ""))
        return hint and f"{hint}, at or around the `worktree`"


@keyword_dataclass
class _GitOnCopy(Git):
    """Reads and writes a worktree's copy of the reftable, which a sandbox may have filled with anything."""

    confinement: Confinement

    async def _confined(self, command: Command, access: Access) -> Command:
        # The copy is the same for every branch, and its caller is what keeps it in step.
        sandbox = await self.confinement.for_git(Sandbox(BUBBLEWRAP), command.cwd, "commit", "HEAD", moves_branch=True)
        return replace(sandbox, around=None).wrap(replace(command, env=sandbox.variables))
