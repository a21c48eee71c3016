"""A backlog outlasts the usage windows of the CLIs that say when theirs resets."""

import pytest

from tests.support.project import wait_for, whole_lines
from tests.support.real_clis import DUMMY_KEY, RealCli

TASKS, CALLS_A_WINDOW, WINDOW_SECONDS = 30, 8, 6
LOOPS = {
    "retry": "sandrun retry backlog.yaml --max-retries 0",
    "shell": "until sandrun run backlog.yaml --resume; do [ $? = 1 ] && sandrun wait last || exit 1; done",
}


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("name", ["claude", "codex"])
def test_a_backlog_is_finished_with_one_failed_call_a_window(repo, name, loop):
    cli = RealCli(repo, name)
    if name == "claude":  # Only a subscription has windows.
        del cli.env["ANTHROPIC_API_KEY"]
        cli.env["CLAUDE_CODE_OAUTH_TOKEN"] = DUMMY_KEY
    task = {"agent": name, "for_each": list(range(TASKS)), "prompt": "Do task-{{ item }}-of-the-backlog."}
    repo.write("backlog.yaml", {"max_attempts": 1, "nodes": {"task": task}})
    turns = [{"text": "Done.", "window": [CALLS_A_WINDOW, WINDOW_SECONDS]}]
    process = cli.start(turns, "-c", LOOPS[loop], program="bash")
    # The patience is for each call, as thirty of them take long on a busy machine.
    for count in range(TASKS):
        wait_for(lambda count=count: process.poll() is not None or len(whole_lines(repo.side / "answers")) > count)
    ran = repo.finish(process).exits(0)
    assert ran.out.count("Done.") == TASKS
    statuses = [status for _, status in cli.answers]
    assert statuses == [*([200] * CALLS_A_WINDOW + [429]) * 3, *[200] * 6]
    paid = [request for request, status in zip(cli.requests, statuses, strict=True) if status == 200]
    assert [sum(f"task-{item}-of-the" in request for request in paid) for item in range(TASKS)] == [1] * TASKS
