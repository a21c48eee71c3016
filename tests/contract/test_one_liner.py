"""`sandrun run -p` with the real claude. `.ci/check-installs` runs this on each installed copy too."""

import os

import pytest

from tests.contract.test_jobs import edit_turns, prices_project

PROGRAM = os.environ.get("SANDRUN_TEST_PROGRAM", "sandrun")
pytestmark = pytest.mark.parametrize("cli", ["claude"], indirect=True)


def run_task(cli, turns, prompt, *flags):
    arguments = ["run", "-p", prompt, "--agent", "claude", *flags]
    return cli.project.finish(cli.start(turns, *arguments, program=PROGRAM))


def test_one_line_fixes_a_project_at_the_second_try(cli, repo):
    prices_project(repo)
    wrong, right = "price * percent / 100", "price * (100 - percent) / 100"
    first = [*edit_turns(cli, repo, "price - percent", wrong), {"text": "That should do."}]
    second = [*edit_turns(cli, repo, wrong, right), cli.shell_turn("pytest -q"), {"text": "Mended."}]
    ran = run_task(cli, first + second, "Discounts are wrong.", "--check", "pytest -q").exits(0)

    assert ran.out == "Mended.\n" and "warning" not in ran.err
    assert "assert 20.0 == 180" in cli.requests[len(first)] and "1 passed" in cli.requests[-1]
    assert repo.git("diff", "--name-only") == "shop/prices.py\n"


def test_a_prompt_runs_no_command_and_attaches_no_file(cli, repo):
    repo.write("private.txt", "Not for the model.")
    run_task(cli, [{"text": "Done."}], "/clear {{ it }} from @private.txt").exits(0)
    (request,) = cli.requests
    assert "/clear {{ it }} from" in request and "Not for the model." not in request
