"""Sessions and loops with the real CLIs."""

import pytest

from tests.support.project import WORKFLOWS

TALK = {
    "defaults": {"permissions": "read-only"},
    "nodes": {
        "first": {"prompt": "question-one"},
        "forked": {"prompt": "question-two", "session": {"fork": "first"}},
        "continued": {"prompt": "question-three", "session": {"continue": "first"}},
        "again": {"prompt": "question-four", "session": {"continue": "continued"}},
    },
}


def test_sessions_continue_and_fork_and_each_token_counts_once(cli):
    nodes = {name: node for name, node in TALK["nodes"].items() if name != "forked" or cli.name != "copilot"}
    ran = cli.run([{"text": f"answer-{name}"} for name in nodes], {**TALK, "nodes": nodes}).exits(0)
    history = dict(zip(nodes, cli.requests, strict=True))
    session = {name: node["session_id"] for name, node in ran.nodes.items()}

    assert all(said in history["again"] for said in ("question-one", "answer-first", "answer-continued"))
    assert session["first"] == session["continued"] == session["again"]
    if "forked" in nodes:
        assert "question-one" in history["forked"] and "answer-first" in history["forked"]
        assert "question-two" not in history["again"]
        assert session["forked"] != session["first"]
    usages = [node["usage"] for node in ran.nodes.values()]
    assert usages == [usages[0]] * len(nodes)
    assert (ran.json["usage"]["input_tokens"], ran.json["usage"]["output_tokens"]) == (
        100 * len(nodes),
        20 * len(nodes),
    )


@pytest.mark.parametrize("cli", ["pi"], indirect=True)
def test_a_cli_that_exits_0_without_resuming_is_an_error(cli, repo):
    (repo.dir / "elsewhere").mkdir()
    nodes = {
        "first": {"prompt": "one"},
        "second": {"prompt": "two", "session": {"continue": "first"}, "cwd": "elsewhere"},
    }
    ran = cli.run([{"text": "Hello."}], {"nodes": nodes}).exits(1)
    assert (ran.error["node"], ran.error["exit_code"]) == ("second", 0)
    assert "different project" in ran.err


@pytest.mark.parametrize("cli", ["claude", "codex"], indirect=True)
def test_fix_until_green(cli, repo):
    repo.write(
        "check.sh", 'read -r got < tracked.txt; test "$got" = 42 || { echo "FAILED: wanted 42, got $got"; exit 1; }'
    )
    repo.commit()
    turns = [
        cli.shell_turn("echo 41 > tracked.txt"),
        {"text": "It should pass now."},
        cli.shell_turn("echo 42 > tracked.txt"),
        {"text": "Corrected."},
    ]
    inputs = ["-i", "task=The number is wrong.", "-i", "test=bash check.sh"]
    ran = cli.sandrun(turns, "run", WORKFLOWS / "fix-until-green.yaml", "--json", "--agent", cli.name, *inputs).exits(0)
    assert ["wanted 42, got 41" in request for request in cli.requests] == [False, False, True, True]
    assert [run["status"] for run in ran.nodes["fix.check"]["runs"].values()] == ["failed", "succeeded"]
    assert (repo.dir / "tracked.txt").read_text() == "42\n"


def prices_project(repo):
    repo.write("shop/__init__.py", "")
    repo.write("shop/prices.py", "def discounted(price, percent): return price - percent\n")
    test = """
        from shop.prices import discounted

        def test_ten_percent_off():
            assert discounted(200, 10) == 180
    """
    repo.write("test_prices.py", test)
    repo.commit()


def edit_turns(cli, repo, old, new):
    path = repo.dir / "shop/prices.py"
    if cli.name == "claude":
        edit = {"file_path": str(path), "old_string": old, "new_string": new}
        return [{"tool": ["Read", {"file_path": str(path)}]}, {"tool": ["Edit", edit]}]
    start = "def discounted(price, percent): return"
    patch = f"*** Begin Patch\n*** Update File: {path}\n@@\n-{start} {old}\n+{start} {new}\n*** End Patch"
    return [cli.shell_turn(f"apply_patch <<'EOF'\n{patch}\nEOF")]


@pytest.mark.parametrize("cli", ["claude", "codex"], indirect=True)
def test_a_prompt_a_check_and_rounds_fix_a_project_at_the_second_try(cli, repo):
    prices_project(repo)
    run_tests = cli.shell_turn("pytest -q")
    wrong, right = "price * percent / 100", "price * (100 - percent) / 100"
    first = [*edit_turns(cli, repo, "price - percent", wrong), run_tests, {"text": "That should do."}]
    second = [*edit_turns(cli, repo, wrong, right), run_tests, {"text": "It takes off a percentage now."}]
    fix = {"prompt": "Discounts are wrong.", "check": "pytest -q", "repeat": {"max": 3}}
    ran = cli.run(first + second, {"nodes": {"fix": fix}}).exits(0)

    assert ran.output == "It takes off a percentage now." and "warning" not in ran.err
    assert [run["status"] for run in ran.nodes["fix.check"]["runs"].values()] == ["failed", "succeeded"]
    opening, after_own_run, next_opening = (cli.requests[at] for at in (0, len(first) - 1, len(first)))
    assert "this check must pass" in opening and "1 failed" not in opening
    assert "1 failed" in after_own_run and "assert 20.0 == 180" in next_opening and "1 passed" in cli.requests[-1]
    assert repo.git("diff", "--name-only") == "shop/prices.py\n"


CHECKS = {
    "chain": {"check": "probe chain-1 . && probe chain-2 -q"},
    "pipe": {"check": "probe pipe 2>&1 | tail -n 5"},
    "variable": {"check": "CI=1 probe variable"},
    "quotes": {"check": "probe quotes -k 'a or b' \"$(echo c)\""},
    "argv": {"check": ["probe", "argv", "a b"]},
    "lines": {"check": "for each in 1 2; do\n  probe lines-$each\ndone >&2"},
    "place": {"check": {"run": "probe place", "env": {"CI": "it's on"}}, "cwd": "shop"},
}
PROBED = [
    *("chain-1 . in work", "chain-2 -q in work", "pipe in work", "variable in work 1", "quotes -k a or b c in work"),
    *("argv a b in work", "lines-1 in work", "lines-2 in work", "place in shop it's on"),
]


@pytest.mark.parametrize("cli", ["claude", "codex", "opencode", "opencode-2", "gemini", "copilot"], indirect=True)
@pytest.mark.parametrize("store", ["records", "my records"])
def test_an_agent_can_run_each_check_as_it_is_told_and_nothing_else(cli, repo, store):
    repo.home = repo.root / store
    repo.env["SANDRUN_HOME"] = str(repo.home)
    prices_project(repo)
    repo.program("probe", 'echo "<$* in ${PWD##*/}${CI:+ $CI}>"')
    nodes = {"edit": {"prompt": "Go."}, **CHECKS}
    # The scripts' paths hold the run's id, which the mock learns from the prompt as a model would.
    told = r"```\\n([^`]*)\\n```\\nYou may run it|use this command: ([^\\]+)"
    turns = [{**cli.shell_turn("<found>"), "find": [told, number]} for number in range(len(CHECKS))]
    ran = cli.run([*turns, cli.shell_turn("bash -c 'probe other'"), {"text": "Done."}], {"nodes": nodes}).exits(0)
    assert [each for each in PROBED if f"<{each}>" not in cli.requests[-1]] == [], ran.err
    assert ("other in work" in cli.requests[-1]) == (cli.name == "codex")
