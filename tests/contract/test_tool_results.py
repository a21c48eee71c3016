"""Each real CLI's stream gives what a transcript needs."""

import re

from tests.support.agents import one_agent


def test_a_command_that_failed_shows_beside_the_claim_that_it_passed(cli, repo):
    turns = [cli.shell_turn("no-such-tester -q"), cli.shell_turn("echo fine"), {"text": "All tests pass."}]
    # claude refuses `full` to root.
    keys = {"allow": ["no-such-tester", "echo"]} if cli.name == "claude" else {"permissions": "full"}
    cli.run(turns, one_agent(**keys)).exits(0)
    logs = repo.sandrun("logs", "last").exits(0).out
    without_code = {"gemini": r"ended \(no exit code in the stream\)", "pi": "FAILED"}
    outcome = without_code.get(cli.release, "FAILED, exit code 127")
    story = rf"tool 1 .*no-such-tester -q.*\nresult 1 +{outcome}\n.*command not found\n(?s:.*)"
    story += r"tool 2 .*\nresult 2 +(ok|ended .*)\n +fine\n(?s:.*)agent +All tests pass.\n"
    assert re.search(story, logs), logs
