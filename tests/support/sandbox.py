import subprocess
from functools import cache

import pytest

from tests.support.containers import ENGINE_NAMES


@cache
def _bubblewrap_works():
    probe = "bwrap --unshare-all --unshare-user --ro-bind / / true"
    return subprocess.run(probe, shell=True, capture_output=True).returncode == 0


@pytest.fixture
def bubblewrap():
    if not _bubblewrap_works():
        pytest.skip("bubblewrap is not installed, or may not make namespaces here")
    return {"type": "bubblewrap"}


@pytest.fixture(params=["bubblewrap", *ENGINE_NAMES])
def box(request):
    """A `sandbox` of each back end."""
    return request.getfixturevalue(request.param)
