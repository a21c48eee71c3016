import pytest

from tests.support.backlog import Backlog


@pytest.fixture
def backlog(repo):
    return Backlog(repo)
