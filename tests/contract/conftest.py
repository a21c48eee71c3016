import pytest

from tests.support.project import CLIS
from tests.support.real_clis import NEWER, RealCli


@pytest.fixture(params=[*CLIS, *NEWER])
def cli(request, repo):
    return RealCli(repo, request.param)
