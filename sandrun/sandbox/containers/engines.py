"""What differs between Podman and Docker, and the calls to either that start no container."""

import asyncio
import json
import os
import shutil
import subprocess
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from sandrun.durations import format_duration
from sandrun.errors import SandboxError
from sandrun.process.protocol import ENGINE_SECONDS
from sandrun.process.spawn import CapturedOutput, Command, ProcessError, Spawner, capture, inherited
from sandrun.sandbox.containers.entrypoint import PROXY_VARIABLES

_IMAGE_SECONDS = 3600
# By default, Podman fills a tmpfs with a copy of what it is meant to hide.
_PODMANS_TMPFS = ("U", "notmpcopyup")


class Identity(NamedTuple):
    """The user that a container runs as, chosen so that the files written inside belong to sandrun's user."""

    uid: int
    gid: int
    mapping_options: tuple[str, ...]
    tmpfs_options: tuple[str, ...]
    """A runtime gives a tmpfs the mode of the folder that it hides, so the user must own it."""

    @property
    def run_options(self) -> list[str]:
        return [*self.mapping_options, f"--user={self.uid}:{self.gid}"]

    @property
    def is_mapped_to_root(self) -> bool:
        return self.uid != os.getuid()


class Engine:
    program: str
    install: str
    run_options: tuple[str, ...]
    remove_options: tuple[str, ...]
    removes_itself: bool
    """This is true if `run_options` see to it that a container is gone when its client ends."""

    @cached_property
    def path(self) -> str:
        found = shutil.which(self.program)
        if found:
            return os.path.abspath(found)
        return self.program

    async def identity(self) -> Identity:
        raise NotImplementedError

    async def variable_options(self, image: str) -> list[str]:
        """Returns the options that keep the engine from adding variables of the user's to those of the image."""
        return []

    def removal(self, *containers: str) -> list[str]:
        return ["rm", "--force", "--volumes", *self.remove_options, *containers]

    async def call(self, *arguments: str, stdin: bytes = b"") -> CapturedOutput:
        """Runs the client, and not under a keeper.

        A keeper would end the process that rootless Podman leaves for all its later calls.
        """
        output = CapturedOutput()
        pipe = subprocess.PIPE
        try:
            process = await asyncio.create_subprocess_exec(
                self.path, *arguments, stdin=pipe, stdout=pipe, stderr=pipe, cwd="/", start_new_session=True
            )
        except OSError as error:
            raise SandboxError(f"{self.program} could not be started: {error.strerror}", hint=self.install) from None
        try:
            out, errors = await asyncio.wait_for(process.communicate(stdin), ENGINE_SECONDS)
        except TimeoutError:
            raise SandboxError(f"{self.program} gave no answer for {format_duration(ENGINE_SECONDS)}") from None
        finally:
            if process.returncode is None:
                process.kill()
            output.code = await process.wait()
        output.stdout(out)
        output.stderr(errors)
        return output

    async def ask(self, *arguments: str, stdin: bytes = b"") -> str:
        """Returns what the client prints. Raises SandboxError if the call fails."""
        output = await self.call(*arguments, stdin=stdin)
        if output.code != 0:
            hint = f"`{self.program} info` must work for the user who runs sandrun"
            raise SandboxError(f"`{self.program} {arguments[0]}` failed", detail=output.reason or None, hint=hint)
        return output.text

    async def make_image(self, spawner: Spawner, fault: str, *arguments: str) -> None:
        """Runs a build or a pull. That takes long, so it runs under a keeper, and ends with the runner.

        If it fails, the error's message starts with `fault`.
        """
        try:
            output = await capture(spawner, Command([self.path, *arguments], Path("/"), inherited()), _IMAGE_SECONDS)
        except ProcessError as error:
            raise SandboxError(f"{fault}: {self.program} {error}") from None
        if output.code != 0:
            if not isinstance(output.code, int):
                fault += f" within {format_duration(_IMAGE_SECONDS)}"
            steps = "\n".join(output.text.splitlines()[-20:])  # Podman prints what a step says on stdout.
            detail = "\n".join(filter(None, [steps, output.errors]))
            raise SandboxError(fault, detail=detail or None)

    async def image_id(self, name: str) -> str | None:
        output = await self.call("image", "inspect", "--format={{.Id}}", name)
        return output.text if output.code == 0 else None


class Podman(Engine):
    program = "podman"
    install = "install Podman, as with `sudo apt install podman` or `brew install podman`"
    # By default it passes the proxy variables in, and takes Ctrl-P in the input for a key of its own.
    run_options = ("--rm", "--http-proxy=false", "--detach-keys=")
    remove_options = ("--time=0", "--ignore")
    removes_itself = True

    async def identity(self) -> Identity:
        mapping: tuple[str, ...] = ()
        if os.getuid() != 0:
            mapping = ("--userns=keep-id",)
        return Identity(os.getuid(), os.getgid(), mapping, _PODMANS_TMPFS)


class Docker(Engine):
    program = "docker"
    install = "install Docker, or use `type: podman`"
    # No --rm: against Podman's service, the client then does not wait for the container's end.
    run_options = ("--detach-keys=ctrl-^,ctrl-^,ctrl-^", "--stop-timeout=0")
    remove_options = ()
    removes_itself = False

    async def identity(self) -> Identity:
        info = await self.ask("info", "--format={{.SecurityOptions}} {{.DockerRootDir}}")
        security_options, _, data_folder = info.partition("] ")
        is_podman = "Podman" in await self.ask("version", "--format={{json .Server.Components}}")
        is_rootless = "name=rootless" in security_options
        tmpfs_options: tuple[str, ...] = ()
        if is_podman:
            tmpfs_options = _PODMANS_TMPFS
            # Podman's service does not say that it is rootless, but its images lie in a folder of the user's.
            is_rootless = is_rootless or (os.path.isdir(data_folder) and os.stat(data_folder).st_uid == os.getuid())
        if is_rootless:
            return Identity(0, 0, (), tmpfs_options)
        if not is_podman:
            tmpfs_options = (f"uid={os.getuid()}", f"gid={os.getgid()}")
        return Identity(os.getuid(), os.getgid(), (), tmpfs_options)

    async def variable_options(self, image: str) -> list[str]:
        """Sets each proxy variable as the image has it, or the client would add the user's, with their passwords."""
        listed = json.loads(await self.ask("image", "inspect", "--format={{json .Config.Env}}", image)) or []
        of_image = {}
        for entry in listed:
            name, _, value = entry.partition("=")
            of_image[name] = value
        return [f"--env={name}={of_image.get(name, '')}" for name in PROXY_VARIABLES]


ENGINES: dict[str, Engine] = {"podman": Podman(), "docker": Docker()}
