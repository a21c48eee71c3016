import os

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.containers import docker, engine, podman  # noqa: E402, F401
from tests.support.project import Project  # noqa: E402
from tests.support.sandbox import box, bubblewrap  # noqa: E402, F401
from tests.support.server import Server  # noqa: E402


@pytest.fixture(autouse=True)
def _no_settings_of_the_user(monkeypatch):
    """For the tests that load a file in this process."""
    monkeypatch.setenv("XDG_CONFIG_HOME", os.devnull)


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    yield project
    project.close()


@pytest.fixture
def repo(project):
    """A project whose folder is a git repository with one commit."""
    project.init_git()
    return project


@pytest.fixture
def server():
    with Server() as server:
        yield server


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"podman", "docker", "engine"} & set(item.fixturenames):
            item.add_marker("container")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("SANDRUN_TEST_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"a skip is a failure under SANDRUN_TEST_NO_SKIPS: {report.longrepr[2]}"
    return report


def pytest_terminal_summary(terminalreporter):
    if terminalreporter.stats.get("skipped"):
        terminalreporter.line("Some tests were skipped for a program that is missing here; `pytest -rs` names each.")
