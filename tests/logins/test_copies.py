"""A scripted CLI's copy of a login, in each back end. tests/contract/test_logins.py has the real ones."""

import base64
import json

import pytest

from tests.support.agents import one_agent

pytestmark = pytest.mark.slow

FILES = {"pi": ".pi/agent/auth.json", "opencode": ".local/share/opencode/auth.json"}


def login(serial):
    return {"anthropic": {"type": "oauth", "access": f"a{serial}", "refresh": f"r{serial}", "expires": 2**42 + serial}}


def run_cli(project, box, cli, script, login=login):
    """It gives no answer, so the run fails. Returns the user's login afterwards, which is a link as in dotfiles."""
    (real := project.side / "auth.json").write_text(json.dumps(login(1)))
    (file := project.root / "user" / FILES[cli]).parent.mkdir(parents=True)
    file.symlink_to(real)
    project.write("renewed.json", json.dumps(login(2)))
    project.program(cli, f'[ "$1" != --version ] || exec echo 1.19.5\nLOGIN={file}; {script}; touch done')
    mounts = [] if box["type"] == "bubblewrap" else [{"path": str(project.bin), "target": "/usr/local/bin"}]
    project.run(one_agent(cli, sandbox={**box, "mounts": mounts})).exits(1)
    assert (project.dir / "done").exists() and file.is_symlink() and not any(project.home.glob("logins/[!.]*"))
    return json.loads(real.read_text())


@pytest.mark.parametrize("cli", FILES)
def test_a_renewal_is_saved_though_the_call_fails(project, box, cli):
    assert run_cli(project, box, cli, "grep -q r1 $LOGIN && cat renewed.json > $LOGIN") == login(2)


@pytest.mark.parametrize("script", ["", "mkfifo $LOGIN", "ln -s $PWD/renewed.json $LOGIN", "echo [ > $LOGIN"])
def test_a_copy_that_is_removed_or_replaced_changes_nothing(project, bubblewrap, script):
    assert run_cli(project, bubblewrap, "pi", f"rm $LOGIN; {script or ':'}") == login(1)


def test_the_tokens_of_another_account_are_not_saved(project, bubblewrap):
    def of_user(serial):
        claims = base64.urlsafe_b64encode(json.dumps({"sub": f"user-{serial}"}).encode()).decode().rstrip("=")
        return {"anthropic": login(serial)["anthropic"] | {"access": f"h.{claims}.s"}}

    assert run_cli(project, bubblewrap, "pi", "cat renewed.json > $LOGIN", of_user) == of_user(1)
