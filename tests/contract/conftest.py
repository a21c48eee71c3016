import pytest

from tests.support.project import CLIS
from tests.support.real_clis import RealCli


@pytest.fixture(params=CLIS)
def cli(request, repo):
    return RealCli(repo, request.param)
