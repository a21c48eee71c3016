"""Builds the sandbox around a node's working folder, and around sandrun's own git calls on what a sandbox wrote.

A workflow declares only a back end, some mounts and the network. `Confinement` adds the rest: the folder itself, as
much of its repository as git needs (`git_mounts.py`, `own_branch.py`), and the user's programs (`programs.py`). It then
makes read-only whatever sandrun or git would later read and act on outside: the workflow, settings, git's config and
its hooks.
"""

import fcntl
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from sandrun.disk import has_git_data
from sandrun.errors import SandboxError
from sandrun.git.calls import Access, Git
from sandrun.git.layout import Layout, repository_of
from sandrun.git.python_environments import support_folder
from sandrun.process.spawn import Command, Spawner
from sandrun.sandbox import git_mounts
from sandrun.sandbox.backends import BUBBLEWRAP, Backends
from sandrun.sandbox.bubblewrap import BEHIND_PROXY
from sandrun.sandbox.git_mounts import GitSettings, protected
from sandrun.sandbox.installations import is_within, link_chain
from sandrun.sandbox.own_branch import OwnBranch
from sandrun.sandbox.programs import Toolchains, missing_mount_hint
from sandrun.sandbox.recipe import Recipe, declared_mounts
from sandrun.sandbox.spec import Backend, Mount, Sandbox, bind_mounts, home, tmpfs
from sandrun.text import canonical_path
from sandrun.workflow.graph import ContainerSpec, GraphNode, container_around
from sandrun.workflow.options import SandboxSettings
from sandrun.workflow.settings import NO_PROJECT_MARK, settings_paths
from sandrun.workflow.templates import Renderer

_COMMANDS_THAT_MOVE_NO_BRANCH = {"read-tree", "update-index", "checkout-index", "merge-tree"}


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
        """`records` is the store's folder.

        `own_files` are those that the next attempt reads and acts on, such as the workflow.
        """
        self._spawner = spawner
        self._records = records
        self.backends = backends or Backends(spawner, records)
        self.own_files = list(own_files)
        self.hooks: dict[Path, Path] = {}
        """For each worktree, the folder of its hooks if that lies outside it."""
        self._settings_paths = list(settings_folders)
        self._settings_folders = _SettingsFolders(self._settings_paths)
        # Nothing can be mounted over a link, so one is safe only in a folder that is read-only inside.
        self._own_links = [link for link in _links_to(self.own_files) if link.parent not in self._settings_paths]
        self._toolchains = Toolchains(records)
        self._git_settings: dict[Path, GitSettings] = {}
        self._branches: dict[tuple[Path, Path], OwnBranch] = {}

    @staticmethod
    def for_run(
        spawner: Spawner,
        records: Path,
        *,
        run_id: str,
        images_home: Path,
        containers: list[ContainerSpec],
        own_files: Iterable[Path],
        settings_folders: Iterable[Path],
        all_have_network: bool,
        tell: Callable[[str], None],
    ) -> "Confinement":
        """Makes the confinement of an attempt whose workflow declares a sandbox. The caller must `stop` it."""
        backends = Backends(spawner, images_home, run_id, containers, tell)
        own_files = [*own_files, *(each.build for each in containers if each.build)]
        if not all_have_network:  # A build has the network, and may run what it copies.
            own_files += backends.copied_into_images()
        return Confinement(spawner, records, own_files, settings_folders, backends)

    def declared_sandbox(
        self, settings: SandboxSettings, container: ContainerSpec | None, render: Renderer | None, directory: Path
    ) -> Sandbox:
        """Returns the sandbox as a workflow declares it. With no `render`, as in a rehearsal, it has no mounts."""
        backend: Backend = BUBBLEWRAP
        if container:
            backend = self.backends.container(container)
        mounts: tuple[Mount, ...] = ()
        if render:
            mounts = declared_mounts(settings.mounts, render, directory)
        hosts = tuple(settings.network) if isinstance(settings.network, list) else None
        return Sandbox(backend, mounts, network=settings.network is True, hosts=hosts)

    def images_of(self, node: GraphNode) -> dict[str, str]:
        """Returns the image ids of the node and those inside it, as far as their containers have been started."""
        images = {}
        for each in node.walk():
            container = container_around(each) if each.spec.starts_program else None
            if container is None:
                continue
            image_id = self.backends.container(container).image_id
            if image_id:
                images[f"image.{each.id}"] = image_id.removeprefix("sha256:")
        return images

    def git(self) -> "ConfinedGit":
        return ConfinedGit(self._spawner, confinement=self)

    @staticmethod
    def git_for_worktree(git: Git, branch: str, base: Sandbox) -> Git:
        """Lets a confined `git` commit to `branch`. Its hooks get the mounts and the network of `base`."""
        assert isinstance(git, ConfinedGit)
        return replace(git, branch=branch, base=base)

    @staticmethod
    def bare_sandbox() -> Sandbox:
        """Returns a sandbox with no mounts and no network."""
        return Sandbox(BUBBLEWRAP)

    missing_mount_hint = staticmethod(missing_mount_hint)

    def recipe(self, declared: Sandbox, folder: Path, branch: str | None) -> Recipe:
        """Describes what `for_node` builds from these arguments, so that `sandrun attach` can build it again."""
        return Recipe(
            declared=declared,
            folder=folder,
            branch=branch,
            hooks=self.hooks.get(folder),
            container=self.backends.pinned(declared.backend),
            own_files=self.own_files,
            settings_folders=self._settings_paths,
        )

    async def for_node(self, base: Sandbox, folder: Path, branch: str | None) -> Sandbox:
        """Builds a node's sandbox, in which `folder` is writable.

        With a `branch`, the folder is a worktree of the run's, and the node can commit there.
        """
        self._refuse_unsafe_folder(folder)
        writable = [*bind_mounts(folder, writable=True), *base.mounts]
        sandbox = replace(base, mounts=tuple(writable))
        read_only = list(self.own_files)

        tree = Path(repository_of(folder) or "/")
        layout = None
        if not home().is_relative_to(tree):
            layout = git_mounts.trusted_layout(tree, self._records)
        if layout:
            settings = await self._git_settings_of(tree)
            git_data = git_mounts.for_committing(tree, layout) if branch else git_mounts.for_reading(tree, layout)
            if tree != folder:
                sandbox = replace(sandbox, mounts=(*bind_mounts(tree), *sandbox.mounts))
            sandbox = self._with_git(sandbox, tree, layout, git_data, settings)
            sandbox = self._with_branch(sandbox, tree, layout, branch)
            read_only += [*settings.config_and_hooks, layout.common]

        self._toolchains.record_writable([*writable, *git_mounts.unguarded_git_data(writable, sandbox.mounts)])
        worktree = tree if branch else None
        for_settings = self._settings_folders.mounts(writable, worktree)
        # The writable folders above a settings folder must not open up a read-only one.
        sandbox = sandbox.plus(
            mount for mount in for_settings if not (mount.writable and is_within(mount.target, read_only))
        )
        sandbox = sandbox.plus(git_mounts.protected([*read_only, self._records], folder))
        sandbox = self._toolchains.added_to(sandbox)
        if sandbox.shows(self._records):
            sandbox = sandbox.plus([tmpfs(self._records)])
        await self._start_backends(sandbox)
        return sandbox

    def _refuse_unsafe_folder(self, folder: Path) -> None:
        if home().is_relative_to(folder):
            fix = "start the run in the project's own folder"
            raise SandboxError(f"the sandbox cannot hide the home folder, as {folder} holds it; {fix}", retryable=False)
        if is_within(folder, self.own_files):
            message = f"`sandbox.build` may copy all of {folder}, so a sandbox there could use the build's network"
            fix = "name the files in COPY, give the Containerfile a folder of its own, or build it and give `image`"
            raise SandboxError(message, hint=fix, retryable=False)
        for link in self._own_links:
            if link.is_relative_to(folder):
                message = f"a sandbox could point the link {link} elsewhere, and the next attempt would obey that"
                raise SandboxError(message, hint=f"name its real place, {os.path.realpath(link)}", retryable=False)

    async def for_git(
        self, base: Sandbox, tree: Path, access: Access, branch: str | None, *, moves_branch: bool = False
    ) -> Sandbox:
        """Builds the sandbox for one of sandrun's own git calls in `tree`."""
        sandbox = replace(base, backend=await self.backends.for_git())
        sandbox = sandbox.plus(bind_mounts(tree, writable=access != "read"))
        layout = git_mounts.trusted_layout(tree, self._records)
        if layout:
            settings = await self._git_settings_of(tree)
            if access == "update":
                git_data = [*bind_mounts(tree / ".git"), *git_mounts.for_updating(layout)]
            elif access == "commit" and branch:
                git_data = git_mounts.for_committing(tree, layout)
            else:
                git_data = git_mounts.for_reading(tree, layout)
            sandbox = self._with_git(sandbox, tree, layout, git_data, settings)
            sandbox = self._with_branch(sandbox, tree, layout, branch if moves_branch else None)
        self._toolchains.record_writable(base.mounts)
        sandbox = self._toolchains.added_to(sandbox)
        await self._start_backends(sandbox)
        return sandbox

    def _with_git(
        self, sandbox: Sandbox, tree: Path, layout: Layout, git_data: list[Mount], settings: GitSettings
    ) -> Sandbox:
        """Adds git's data, the user's git settings, and what a worktree needs from outside itself."""
        mounts = [*git_data, *bind_mounts(*settings.global_files)]
        if tree in self.hooks:
            mounts += git_mounts.for_hooks(self.hooks[tree])
        if tree.is_relative_to(self._records):
            mounts += bind_mounts(support_folder(tree))
        return git_mounts.with_borrowed_objects(sandbox.plus(mounts, settings.env), layout, self._records)

    def _with_branch(self, sandbox: Sandbox, tree: Path, layout: Layout, branch: str | None) -> Sandbox:
        """Lets the sandbox move `branch`. With none, it only sees what other sandboxes have committed in a worktree."""
        is_worktree_of_a_run = tree.parent.parent == self._records / "worktrees"
        if not (branch or is_worktree_of_a_run):
            return sandbox
        own_branch = self._own_branch(tree, layout)
        if branch:
            sandbox = sandbox.plus(own_branch.mounts(branch))
        return replace(sandbox, around=partial(own_branch.kept_in_step, branch))

    def _own_branch(self, tree: Path, layout: Layout) -> OwnBranch:
        key = tree, layout.own
        if key not in self._branches:
            inside = _GitOnCopy(self._spawner, confinement=self)
            self._branches[key] = OwnBranch(Git(self._spawner), inside, tree, layout)
        return self._branches[key]

    async def bring_back_commits(self, worktree: Path) -> None:
        """Moves a worktree's branch to what a killed run's sandbox committed. Until then, its tip may be stale."""
        layout = git_mounts.trusted_layout(worktree, self._records)
        if layout:
            async with self._own_branch(worktree, layout).kept_in_step(None):
                pass

    async def _git_settings_of(self, tree: Path) -> GitSettings:
        if tree not in self._git_settings:
            self._git_settings[tree] = await git_mounts.read_settings(Git(self._spawner), tree)
        return self._git_settings[tree]

    def forget(self, tree: Path) -> None:
        """Drops the cached git settings of a tree whose files, and so whose hooks, have changed."""
        self._git_settings.pop(tree, None)

    async def _start_backends(self, sandbox: Sandbox) -> None:
        await self.backends.start(sandbox.backend)
        if sandbox.hosts is not None:
            await self.backends.start(BEHIND_PROXY)

    async def stop(self) -> None:
        self._settings_folders.release()
        await self.backends.stop()


def _links_to(files: Iterable[Path]) -> list[Path]:
    """Returns every link that lies on the way to one of the files."""
    steps: set[Path] = set()
    for file in set(files):
        for name in link_chain(file):
            steps.update([name, *name.parents])
    return sorted(canonical_path(step) for step in steps if os.path.islink(step))


@dataclass(eq=False, repr=False, kw_only=True)
class ConfinedGit(Git):
    """Runs git in a sandbox, as it runs hooks, filters and nested repositories' config that a node may have written."""

    is_confined = True

    confinement: Confinement
    base: Sandbox = field(default_factory=Confinement.bare_sandbox)
    branch: str | None = None

    async def _confined(self, command: Command, access: Access) -> Command:
        if access == "bookkeeping":
            return command
        moves_branch = access == "commit" and _COMMANDS_THAT_MOVE_NO_BRANCH.isdisjoint(command.argv)
        sandbox = await self.confinement.for_git(self.base, command.cwd, access, self.branch, moves_branch=moves_branch)
        private_folders = []
        if self.store:
            private_folders.append(self.store.objects)
        if self.index:
            private_folders.append(self.index.parent)
        sandbox = sandbox.plus(bind_mounts(*dict.fromkeys(private_folders), writable=self.index is not None))
        return sandbox.wrap(replace(command, env={**sandbox.variables, **self.env, **self.private_variables}))

    async def _confinement_hint(self, command: Command, access: Access, said: str) -> str | None:
        if access == "bookkeeping":
            return None
        sandbox = await self.confinement.for_git(self.base, command.cwd, access, self.branch)
        hint = missing_mount_hint(sandbox, said, command.cwd, command.env.get("PATH", ""))
        if hint is None:
            return None
        return f"{hint}, at or around the `worktree`"


@dataclass(eq=False, repr=False, kw_only=True)
class _GitOnCopy(Git):
    """Reads and writes a worktree's copy of the reftable, which a sandbox may have filled with anything."""

    confinement: Confinement

    async def _confined(self, command: Command, access: Access) -> Command:
        # The copy is the same for every branch, and its caller is what keeps it in step.
        sandbox = await self.confinement.for_git(Sandbox(BUBBLEWRAP), command.cwd, "commit", "HEAD", moves_branch=True)
        return replace(sandbox, around=None).wrap(replace(command, env=sandbox.variables))


class _SettingsFolders:
    """Mounts each folder that may hold settings read-only.

    A missing folder is made empty, to be mounted over. Its lock keeps another run from removing it meanwhile.
    """

    def __init__(self, folders: Iterable[Path]) -> None:
        self._folders = list(dict.fromkeys(folders))
        self._projects = {file.parent.parent for file in settings_paths(self._folders) if file.exists()}
        self._locks: dict[Path, int] = {}

    def mounts(self, declared: Iterable[Mount], worktree: Path | None) -> Iterator[Mount]:
        """Covers the settings in each writable mount. A worktree's copies count too, as a merge would bring them."""
        folders = list(self._folders)
        if worktree:
            folders += self._copies_in(worktree)
        for mount in declared:
            if mount.source and mount.writable:
                yield from self._mounts_below(mount.target, mount.source.resolve(), folders)

    def _copies_in(self, worktree: Path) -> Iterator[Path]:
        for folder in self._folders:
            if repository := repository_of(folder):
                yield worktree / folder.relative_to(repository)

    def _mounts_below(self, target: Path, source: Path, folders: list[Path]) -> Iterator[Mount]:
        paths = []
        for folder in folders:
            if source in folder.parents and folder.parent.is_dir():
                self._make_and_lock(folder)
                paths += [folder, *folder.iterdir()]
        for mount in protected(paths, source):
            yield Mount(target / mount.target.relative_to(source), mount.source, mount.writable)

    def _make_and_lock(self, folder: Path) -> None:
        if folder.is_symlink() or folder.is_file():
            raise SandboxError(f"a sandbox could replace {folder}; make it a real folder", retryable=False)
        while not self._is_locked(folder):  # Another run may remove it just before the lock is taken.
            if folder in self._locks:
                os.close(self._locks.pop(folder))
            folder.mkdir(exist_ok=True)
            with suppress(FileNotFoundError):
                self._locks[folder] = os.open(folder, os.O_RDONLY)
                fcntl.flock(self._locks[folder], fcntl.LOCK_SH)
                # A `.git` that the sandbox makes here must not end the search for the settings above.
                has_settings_above = not self._projects.isdisjoint(folder.parent.parents)
                if has_settings_above and not has_git_data(folder.parent):
                    (folder / NO_PROJECT_MARK).mkdir(exist_ok=True)

    def _is_locked(self, folder: Path) -> bool:
        return folder in self._locks and folder.exists() and os.fstat(self._locks[folder]).st_nlink > 0

    def release(self) -> None:
        """Removes the folders that are empty, and that no other run has locked."""
        for folder, lock in self._locks.items():
            with suppress(OSError):  # It holds settings, or another run needs it.
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if (folder / NO_PROJECT_MARK).exists() and not has_git_data(folder.parent):
                    (folder / NO_PROJECT_MARK).rmdir()
                folder.rmdir()
            os.close(lock)
        self._locks.clear()
