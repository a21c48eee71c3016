import pytest

from tests.support.real_clis import CLIS, RealCli


@pytest.fixture(params=CLIS)
def cli(request, repo):
    return RealCli(repo, request.param)
