"""The back end for one image in one engine. Each command gets a container of its own, from one call of the client.

`ssh`, `whoami` and Node.js fail for a user who has no name. Podman adds the user to the image's /etc/passwd and
/etc/group, and Docker does not. So one container for each image shows what those files hold, and any that lacks the
user is covered by a copy with one more line.
"""

import asyncio
import csv
import grp
import io
import os
import pwd
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from sandrun.disk import PRIVATE_FOLDER
from sandrun.errors import ErrorInfo, SandboxError
from sandrun.process.protocol import ENGINE_SECONDS, SCRIPT, STATUS
from sandrun.process.spawn import Command, Delegation, ProcessError, Spawner, capture, inherited
from sandrun.sandbox.containers import entrypoint
from sandrun.sandbox.containers.builds import content_digest
from sandrun.sandbox.containers.engines import ENGINES, Identity
from sandrun.sandbox.containers.ownership import Inventory, container_name
from sandrun.sandbox.spec import Mount, Sandbox, bind_mounts, empty_folders, home, outermost_first, tmpfs
from sandrun.text import digest
from sandrun.workflow.graph import ContainerSpec
from sandrun.workflow.options import chooses_network

_CONFINING = ("--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges", "--security-opt=label=disable")
# An engine's log would keep the output unmasked.
_PLAIN = ("--log-driver=none", "--no-healthcheck", "--sig-proxy=false")
_UNSEEN_PATH = r"(?m)bind source path does not exist: (.+?)\.?$|statfs (.+): no such file or directory"
_EMPTY_TAR = bytes(1024)
_HOST_SYSTEM = tuple(map(Path, ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/opt", "/nix")))
# Not all of /etc is shown, as that is where the engine puts files of its own.
_HOST_SETTINGS = tuple(Path("/etc", name) for name in ("alternatives", "gitconfig", "ld.so.cache", "ssl", "pki"))

_ACCOUNT_FILES = ("passwd", "group")
PRINT_ACCOUNTS = f"""
for file in {" ".join(_ACCOUNT_FILES)}; do
    [ ! -r /etc/$file ] || while IFS= read -r line || [ "$line" ]; do printf '%s\\n' "$file $line"; done < /etc/$file
done
"""


class Container:
    """The back end for one image.

    A spec with neither `image` nor `build` shows the host's system in an empty image, for sandrun's git calls.
    """

    def __init__(self, spec: ContainerSpec, home: Path, owner: str, tell: Callable[[str], None]) -> None:
        self.spec = spec
        self._owner = owner
        self._tell = tell
        self._engine = ENGINES[spec.engine]
        self._inventory = Inventory(home, self._engine)
        self.program = self._engine.program
        self.install = self._engine.install
        self.system: tuple[Path, ...] = ()
        if not (spec.image or spec.build):
            self.system = (*_HOST_SYSTEM, *_HOST_SETTINGS)
        self.image_id: str | None = None
        """The id is found by `start`. A name that moves to another image after that changes nothing."""
        self._identity = Identity(os.getuid(), os.getgid(), (), ())
        self._variable_options: list[str] = []
        self._accounts: list[Mount] | None = None
        """These mounts give the user a name. They are None until `start` has succeeded."""
        self._failure: ErrorInfo | None = None
        self._starting = asyncio.Lock()
        self._registration = ExitStack()

    @property
    def image_name(self) -> str:
        if self.spec.image:
            return self.spec.image
        if self.spec.build:
            return f"built from {self.spec.build}"
        return "for git"

    async def start(self, spawner: Spawner) -> None:
        """Finds, pulls or builds the image. A failure is kept, so that each later node does not try again."""
        async with self._starting:
            if self._failure:
                again = SandboxError(self._failure.message)
                again.info = self._failure
                raise again
            if self._accounts is None:
                try:
                    self._identity = await self._engine.identity()
                    self.image_id = await self._find_image(spawner)
                    self._variable_options = await self._engine.variable_options(self.image_id)
                    self._accounts = await self._find_accounts(spawner)
                except SandboxError as error:
                    self._failure = error.info
                    raise

    async def _find_image(self, spawner: Spawner) -> str:
        engine = self._engine
        if self.spec.image:
            name = self.spec.image
            built_image = None
        else:
            tag = content_digest(self.spec.build) if self.spec.build else "empty"
            name = built_image = f"{self._inventory.repository}:{tag}"
        self._registration.enter_context(self._inventory.register(self._owner, built_image))
        if found := await engine.image_id(name):
            return found
        await engine.ask("info")  # An engine that does not work has no images either.
        if self.spec.image:
            await self._pull(name, spawner)
        else:
            async with self._inventory.building(name):
                if not await engine.image_id(name):
                    await self._build(name, spawner)
        return await engine.ask("image", "inspect", "--format={{.Id}}", name)

    async def _find_accounts(self, spawner: Spawner) -> list[Mount]:
        """Finds the mounts that give the user a name. If no container can start, the first node will say why."""
        uid = self._identity.uid
        gid = self._identity.gid
        key = digest(str(self.image_id), *self.spec.args, f"{uid}:{gid}:{Path.home()}")[:24]
        folder = self._inventory.folder / ".accounts" / key
        if not folder.exists():
            with suppress(SandboxError, OSError):
                probe = self.wrap(Sandbox(self), Command([entrypoint.SHELL, "-c", PRINT_ACCOUNTS], Path("/"), {}))
                output = await capture(spawner, probe, ENGINE_SECONDS)
                if output.code == 0:
                    _save_accounts(folder, output.text, uid, gid)
        return _account_mounts(folder)

    async def _pull(self, name: str, spawner: Spawner) -> None:
        fault = f"{self.program} has no image {name}"
        is_local_name = re.match(r"localhost/|(sha256:)?[0-9a-f]{64}$", name)
        if is_local_name or "--pull=never" in "=".join(self.spec.args):
            raise SandboxError(fault, hint="build or pull it, or give `build` in place of `image`", retryable=False)
        self._tell(f"pulling the image {name}")
        await self._engine.make_image(spawner, f"{fault}, and could not pull it", "pull", "--quiet", name)

    async def _build(self, name: str, spawner: Spawner) -> None:
        file = self.spec.build
        if not file:
            await self._engine.ask("import", "-", name, stdin=_EMPTY_TAR)
            return
        self._tell(f"building the image of {file}")
        arguments = ("build", "--force-rm", f"--tag={name}", f"--file={file}", str(file.parent))
        await self._engine.make_image(spawner, f"the image of {file} could not be built", *arguments)

    def wrap(self, sandbox: Sandbox, command: Command) -> Command:
        engine = self._engine
        name = container_name(self._owner)
        folder = self._inventory.folder_of(name)
        argv = self._run_argv(sandbox, command, name, folder)
        env = command.env
        if self._identity.is_mapped_to_root:
            # claude will not take full permissions as root without this, and here root is only the user.
            env = {"IS_SANDBOX": "1", **env}
        try:
            script = entrypoint.script_for(replace(command, env=env))
        except ProcessError as error:
            raise SandboxError(f"{command.argv[0]} {error}", retryable=False) from None
        delegation = Delegation(
            folder=folder,
            script=script,
            terminate=[engine.path, "exec", name, entrypoint.SHELL, "-c", entrypoint.TERMINATE],
            remove=[engine.path, *engine.removal(name)],
            removes_itself=engine.removes_itself,
            failure=lambda status, said: self._failure_of(command, status, said),
        )
        return replace(command, argv=argv, cwd=Path("/"), env=inherited(), delegation=delegation)

    def _run_argv(self, sandbox: Sandbox, command: Command, name: str, folder: Path) -> list[str]:
        assert self.image_id
        argv = [self._engine.path, "run", *self._engine.run_options, *_PLAIN, *_CONFINING, *self._identity.run_options]
        if command.terminal is not None:
            argv += ["--interactive", "--tty"]
        elif command.stdin:
            argv.append("--interactive")
        if not chooses_network(self.spec.args):
            argv.append("--network=host" if sandbox.network else "--network=none")
        argv += self._variable_options
        argv += _mount_options(self._identity, [*bind_mounts(*self.system), *(self._accounts or ()), *sandbox.mounts])
        for file in (SCRIPT, STATUS):
            argv.append(_bind_option(folder / file, Path(entrypoint.FOLDER, file), writable=True))
        argv += self.spec.args
        # These come after the user's `args`, so that those cannot undo them.
        argv += [f"--name={name}", self._inventory.label_option(), "--pull=never", "--init=false", "--detach=false"]
        argv += [f"--entrypoint={entrypoint.SHELL}", self.image_id, "-c", entrypoint.ENTRYPOINT]
        return argv

    def _failure_of(self, command: Command, status: str, said: str) -> SandboxError:
        """Explains a container that gave no exit code. Its script wrote `status`, and the client printed `said`."""
        if status == "missing":
            message = f"{command.argv[0]} is not on PATH in the image {self.image_name}"
            hint = "install it there; the programs of the host are not used"
            return SandboxError(message, hint=hint, retryable=False)
        if status == "folderless":
            return SandboxError(f"the working directory {command.cwd} cannot be entered in the container")
        if unseen := re.search(_UNSEEN_PATH, said):
            hint = (
                f"{self.program}'s engine cannot see {unseen[1] or unseen[2]}. If it runs in a virtual machine, "
                "share that folder with it, or keep the project, SANDRUN_HOME and the mounts in your home folder."
            )
            return SandboxError(f"{self.program} could not run the container", detail=said, hint=hint, retryable=False)
        if status == "started":
            return SandboxError(f"{self.program} lost the container", detail=said or None)
        return SandboxError(f"{self.program} could not run the container", detail=said or None)

    async def stop(self, spawner: Spawner) -> None:
        """Marks the owner as ended. Each container was removed by its keeper, and a built image stays."""
        self._registration.close()


def _mount_options(identity: Identity, mounts: Iterable[Mount]) -> Iterator[str]:
    by_target = {mount.target: mount for mount in (*empty_folders(), *mounts)}
    for mount in list(by_target.values()):
        around = _nearest_around(mount, by_target)
        if around is None:
            continue
        if around.source and around.writable:
            _make_mount_point(mount, around.source.resolve(), mount.target.relative_to(around.target))
        elif not around.source and around.target.is_relative_to(home()):
            # The engine would make the folders between as root, and a program could not write to ~/.cache.
            by_target |= {each: tmpfs(each) for each in mount.target.parents if around.target in each.parents}
    for mount in outermost_first(by_target.values()):
        if mount.source:
            yield _bind_option(mount.source, mount.target, mount.writable)
        elif ":" in str(mount.target):
            raise SandboxError(f"a container cannot hide {mount.target}, as its path has a colon", retryable=False)
        else:
            options = ",".join(["rw", "exec", "mode=1777", *identity.tmpfs_options])
            yield f"--tmpfs={mount.target}:{options}"


def _nearest_around(mount: Mount, by_target: dict[Path, Mount]) -> Mount | None:
    for folder in mount.target.parents:
        if folder in by_target:
            return by_target[folder]
    return None


def _bind_option(source: Path, target: Path, writable: bool) -> str:
    """Returns the option for a bind mount. The engines read it as CSV, so a comma or a quote must be quoted."""
    fields = ["type=bind", f"source={source}", f"target={target}"]
    if not writable:
        fields.append("readonly")
    line = io.StringIO()
    csv.writer(line).writerow(fields)
    return "--mount=" + line.getvalue().removesuffix("\r\n")


def _make_mount_point(mount: Mount, folder: Path, relative: Path) -> None:
    """Makes a missing mount point in the user's `folder`. One that the engine made would not belong to the user."""
    point = (folder / relative).resolve()
    if not point.is_relative_to(folder) or point.exists():
        return
    try:
        point.parent.mkdir(parents=True, exist_ok=True)
        if mount.source and not mount.source.is_dir():
            point.touch()
        else:
            point.mkdir(exist_ok=True)
    except OSError as error:
        raise SandboxError(f"nothing can be mounted at {point}: {error.strerror}") from None


def _save_accounts(folder: Path, printed: str, uid: int, gid: int) -> None:
    """Makes `folder`, with a copy of each account file that lacks the user. PRINT_ACCOUNTS gave `printed`."""
    user = group = "user"
    with suppress(KeyError):
        user = group = pwd.getpwuid(uid).pw_name
        group = grp.getgrgid(gid).gr_name
    entries = {"passwd": f"{user}:x:{uid}:{gid}::{Path.home()}:/bin/sh", "group": f"{group}:x:{gid}:"}
    folder.parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        made = Path(scratch, "accounts")
        made.mkdir()
        for name, entry in entries.items():
            lines = [line.removeprefix(f"{name} ") for line in printed.splitlines() if line.startswith(f"{name} ")]
            if _id_in(entry) not in map(_id_in, lines):
                (made / name).write_bytes(os.fsencode("\n".join([entry, *lines, ""])))
        with suppress(OSError):  # Another run was quicker.
            made.rename(folder)


def _account_mounts(folder: Path) -> list[Mount]:
    return [Mount(Path("/etc", name), folder / name) for name in _ACCOUNT_FILES if (folder / name).exists()]


def _id_in(line: str) -> str | None:
    fields = line.split(":")
    if len(fields) < 3:
        return None
    return fields[2]
