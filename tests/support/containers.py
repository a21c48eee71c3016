"""The user's own rootless Podman, made usable from a project that has a scratch HOME. Or a Docker engine, if named."""

import json
import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest

from tests.support.project import wait_for

IMAGE = "localhost/sandrun-test"
"""bash, git and the common small tools; see .ci/image-files."""
AGENTS_IMAGE = "localhost/sandrun-test-agents"
"""The same, with Node.js, claude and codex."""

_USERS_ENV = dict(os.environ)
DOCKER_HOST = os.environ.get("SANDRUN_TEST_DOCKER_HOST")
"""The engine to test in place of Podman. It must have IMAGE."""
ENGINE = "docker" if DOCKER_HOST else "podman"
"""The client that finds what a test has made."""
ENGINE_NAMES = [pytest.param(name, marks=pytest.mark.container) for name in dict.fromkeys([ENGINE, "docker"])]


def _podman(*arguments):
    return subprocess.run(["podman", *arguments], env=_USERS_ENV, capture_output=True, text=True)


@cache
def has_image(image):
    return os.geteuid() != 0 and bool(shutil.which("podman")) and _podman("image", "exists", image).returncode == 0


def require_image(image):
    if not has_image(image):
        pytest.skip(f"needs an ordinary user whose Podman has the image {image}; see docs/development.md")


@cache
def _storage_settings():
    store = json.loads(_podman("info", "--format=json").stdout)["store"]
    keys = {"driver": "graphDriverName", "rootless_storage_path": "graphRoot", "runroot": "runRoot"}
    return "[storage]\n" + "".join(f"{key} = {json.dumps(store[name])}\n" for key, name in keys.items())


def engine_variables(folder):
    """What leads Podman to the user's images and settings when HOME is another folder."""
    (folder / "storage.conf").write_text(_storage_settings())
    variables = {"CONTAINERS_STORAGE_CONF": str(folder / "storage.conf")}
    settings = Path(_USERS_ENV.get("XDG_CONFIG_HOME") or Path.home() / ".config", "containers/containers.conf")
    if settings.exists():
        variables["CONTAINERS_CONF"] = str(settings)
    return variables | {name: _USERS_ENV[name] for name in ("XDG_RUNTIME_DIR", "CONTAINERS_CONF") if name in _USERS_ENV}


@pytest.fixture
def podman(project):
    """Lets the project's commands use Podman. The value is a `sandbox` for a workflow."""
    require_image(IMAGE)
    project.env |= engine_variables(project.root)
    return {"type": "podman", "image": IMAGE}


@pytest.fixture
def engine(request):
    """The same for whichever engine is tested."""
    return request.getfixturevalue(ENGINE)


@pytest.fixture
def docker(request, project):
    """The same for the `docker` client, against that engine or else a Podman service of the test's own."""
    if DOCKER_HOST:
        project.env["DOCKER_HOST"] = DOCKER_HOST
        yield {"type": "docker", "image": IMAGE}
        return
    request.getfixturevalue("podman")
    if not shutil.which("docker"):
        pytest.skip("the docker client is not installed")
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        socket = Path(folder, "socket")
        service = project.start(
            "podman", "system", "service", "--time=0", f"unix://{socket}", stderr=subprocess.DEVNULL
        )
        wait_for(socket.exists)
        project.env["DOCKER_HOST"] = f"unix://{socket}"
        yield {"type": "docker", "image": IMAGE}
        service.terminate()
        service.wait()
