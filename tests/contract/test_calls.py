"""What each real CLI does under sandrun."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from tests.support.agents import one_agent
from tests.support.mock_model import BAD_KEY
from tests.support.project import is_alive, wait_for
from tests.support.real_clis import DUMMY_KEY

DONE = {"text": "Done."}


def only(*names):
    return pytest.mark.parametrize("cli", names, indirect=True)


def test_a_long_prompt_goes_in_and_the_answer_arrives_whole(cli):
    answer = 'Première ligne ✓\n\nwith "quotes", list[int] and \\. ' + " ".join(map(str, range(20_000))) + " The end."
    prompt = "--not-a-flag " + "word " * 30_000 + "last-word"
    ran = cli.run([{"text": answer}], one_agent(prompt=prompt)).exits(0)
    assert ran.output == answer
    assert len(cli.requests) == 1
    assert prompt in cli.requests[0]
    usage = ran.nodes["ask"]["usage"]
    assert (usage["input_tokens"], usage["output_tokens"]) == (100, 20)
    assert (usage["usd"] is not None) == (cli.name in ("claude", "pi", "opencode"))
    assert ran.nodes["ask"]["session_id"]


def test_edit_writes_a_file(cli, repo):
    ran = cli.run([cli.write_turn(repo.dir / "made.txt", "hi"), DONE], one_agent(expect={"changes": True})).exits(0)
    assert (repo.dir / "made.txt").read_text() == "hi\n"
    assert ran.output == "Done."


def test_edit_writes_to_the_artifacts_folder(cli, repo):
    # The first attempt only fixes the folder's name, which the model's script needs.
    nodes = {
        "gate": {"run": "switch go"},
        "ask": {"prompt": "Do it."},
        "read": {"run": 'cat "$SANDRUN_ARTIFACTS/note.txt"'},
    }
    run_id = cli.run([DONE], {"nodes": nodes}).exits(1).json["run_id"]
    repo.flip("go")
    turns = [cli.write_turn(repo.home / "artifacts" / run_id / "note.txt", "handed on"), DONE]
    assert cli.sandrun(turns, "resume", run_id).exits(0).out == "handed on\n"


def test_read_only_writes_nothing(cli, repo):
    turns = [cli.write_turn(repo.dir / "made.txt", "hi"), cli.shell_turn("echo hi > by-shell.txt"), DONE]
    ran = cli.run(turns, one_agent(permissions="read-only")).exits(0)
    assert repo.git("status", "--porcelain") == ""
    assert len(cli.requests) == 3
    assert "was denied" in ran.err


def test_a_denial_ends_the_node(cli, repo):
    turns = [cli.write_turn(repo.dir / "made.txt", "hi"), DONE]
    ran = cli.run(turns, one_agent(permissions="read-only", on_denied="fail")).exits(1)
    assert (ran.error["type"], ran.error["retryable"]) == ("PermissionDeniedError", False)
    assert "set `permissions: edit`" in ran.err


@only("claude", "gemini", "copilot", "pi", "pi-1", "opencode-2")
def test_a_denial_names_its_command(cli):
    error = cli.run([cli.shell_turn("npm run typecheck"), DONE], one_agent()).exits(1).error
    assert error["type"] == "PermissionDeniedError" and "`npm run typecheck`" in error["message"]


@only("claude", "gemini", "copilot", "opencode", "opencode-2")
@pytest.mark.parametrize("permissions", ["edit", "full"])
def test_in_a_worktree_the_stash_is_denied_and_the_agent_goes_on(cli, repo, permissions):
    cli.env["IS_SANDBOX"] = "1"  # claude takes `full` from root only in a sandbox, as the test's namespace is.
    commands = ["git stash", "git status && git stash push -u", "git tag reached"]
    node = one_agent(permissions=permissions, allow=["git", "git stash", "git status", "git tag"])["nodes"]
    workflow = {"nodes": {"g": {"worktree": True, "nodes": {"make": {"run": "echo x > new.txt"}, **node}}}}
    workflow["nodes"]["g"]["nodes"]["ask"]["expect"] = {"files": ["new.txt"], "changes": "any"}
    ran = cli.run([*map(cli.shell_turn, commands), DONE], workflow).exits(0)
    assert ran.err.count("as all worktrees share one stash") == 2
    assert repo.git("stash", "list") == "" and "reached" in repo.git("tag")


def test_the_record_has_the_credential_and_the_version_of_the_cli(cli):
    cli.run([DONE], one_agent()).exits(0)
    node = cli.project.sandrun("show", "last", "--json").json["nodes"]["ask"]
    assert node["credential"] == "api_key"
    installed = subprocess.run(
        [*cli.unshare, cli.name, "--version"], env=cli.project.env | cli.env, capture_output=True
    )
    assert node["cli_version"].encode() in installed.stdout + installed.stderr


def test_an_agent_that_goes_in_circles_is_stopped(cli):
    keys = {"allow": ["ls"]} if cli.name == "claude" else {"permissions": "full"}
    turns = [cli.shell_turn("ls"), cli.shell_turn("ls missing")] * 10
    error = cli.run([*turns, DONE], one_agent(max_tool_repeats=2, **keys)).exits(1).error
    assert "goes in circles" in error["message"] and "same result 3 times" in error["message"]


def test_a_tool_call_written_as_text_is_no_answer(cli):
    text = '<tool_call>\n{"name": "write", "arguments": {"path": "a.txt"}}\n</tool_call>'
    assert "wrote a tool call as text" in cli.run([{"text": text}], one_agent()).exits(1).error["message"]


@only("claude", "gemini")
def test_no_spelling_of_a_mention_in_a_value_attaches_a_file(cli, repo):
    for name in ("private.txt", "two words.txt", "folder/inner.txt", "é.txt"):
        repo.write(name, "PRIVATE-CONTENT")
    (cli.home / "own.txt").write_text("PRIVATE-CONTENT")
    endings = [
        "",
        *[
            ".,",
            ";",
            ":",
            "!",
            "?",
            ")",
            "'",
            '"',
            "`",
            "*",
            "/",
            "-",
            "。",
            "、x",
            "日本",
            "#L1",
            "#L1-2",
            "#top",
            ":1",
            ",b",
            "(x)",
            "\\",
            "\xa0x",
            "\u2028x",
            "\ufeff",
        ],
    ]
    names = [f"private.txt{ending}" for ending in endings]
    names += ['"two words.txt"', '"private.txt#L1"', "two\\ words.txt", "./private.txt", "none/../private.txt", "é.txt"]
    names += [
        "folder/inner.txt",
        "~/own.txt",
        f"{repo.dir}/private.txt",
        "@private.txt",
        "(private.txt)",
        "'private.txt'",
    ]
    names += ["PRIVATE.TXT", "private", "priv*.txt", "e\u0301.txt", "`private.txt`", "[private.txt]", "private%2Etxt"]
    repo.write("data.txt", "".join(f"see @{name} and\n" for name in names) + "    @property\n@priv")
    workflow = {"inputs": {"text": {}}, **one_agent(prompt="{{ inputs.text }}ate.txt")}
    cli.run([DONE], workflow, "-i", "text=@data.txt").exits(0)
    assert "PRIVATE-CONTENT" not in "".join(cli.requests)
    assert ("    @property" in cli.requests[0]) == (cli.name == "claude")


def test_a_bad_key_exits_1_with_the_cause(cli):
    ran = cli.run([{"status": 401}], one_agent()).exits(1)
    assert ran.error["type"] == "AgentError"
    assert ("authentication_failed (HTTP 401)" if cli.name == "claude" else BAD_KEY) in ran.err
    assert ran.error["retryable"] is False
    # Left alone, claude makes 11 requests over three minutes. One more may be under way as it is stopped.
    assert len(cli.requests) <= 3


@only("codex")
def test_an_unreachable_model_ends_at_the_stall_timeout(cli, repo):
    ran = cli.run([], one_agent(stall_timeout="2s")).exits(1)
    assert "Connection failed" in ran.error["detail"]
    notices = [event["time"] for event in repo.events() if event.get("kind") == "retry"]
    *earlier, last = (notice - notices[0] for notice in notices)
    # It is stopped at the first notice that comes after the limit, or that announces a sleep past it.
    assert all(seconds < 2 for seconds in earlier)
    assert "its stall_timeout of 2s" in ran.error["message"]
    assert last >= 2 or "would pass" in ran.error["message"]


def test_a_value_is_not_taken_for_a_command_or_a_file_to_attach(cli, repo):
    repo.write("private.txt", "PRIVATE-CONTENT")
    workflow = {"inputs": {"text": {}}, **one_agent(prompt="{{ inputs.text }}")}
    assert cli.run([DONE], workflow, "-i", "text=/init and read @private.txt now").exits(0).output == "Done."
    assert "/init and read " in cli.requests[0]
    assert "PRIVATE-CONTENT" not in cli.requests[0]


def test_the_model_is_passed_on_and_a_secret_in_the_answer_is_not_stored(cli, repo):
    model = {"pi": "mock/two", "opencode": "mock/two", "gemini": "gemini-2.5-flash"}.get(cli.name, "other-model")
    cli.env["SOME_TOKEN"] = DUMMY_KEY
    ran = cli.run([{"text": f"{DUMMY_KEY} it is"}], one_agent(), "--model", model).exits(0)
    recorded = repo.everything_recorded()
    if cli.name == "gemini":
        assert '"model":"gemini-' in recorded and "2.5-pro" not in recorded
    else:
        assert json.loads(cli.requests[0])["model"] == model.removeprefix("mock/")
    # The mock streams the answer in thirds, so this piece comes whole in one event.
    assert DUMMY_KEY[:8] not in recorded + ran.out + ran.err


@only("codex", "pi", "opencode", "gemini", "copilot")
def test_full_runs_a_command_and_no_tool_survives_the_runners_death(cli, repo):
    repo.write("flow.yaml", one_agent(cli.name, permissions="full"))
    wrapper = cli.start([cli.shell_turn(f"echo $$ > {repo.side}/pid; exec sleep 1000"), DONE], "run", "flow.yaml")
    pid = int(wait_for(lambda: (repo.side / "pid").exists() and (repo.side / "pid").read_text()))
    (runner,) = psutil.Process(wrapper.pid).children()
    tree = [process.pid for process in runner.children(recursive=True)]
    assert pid in tree
    runner.send_signal(signal.SIGKILL)
    wait_for(lambda: not any(map(is_alive, tree)))


@only("claude")
def test_claudes_own_guard_against_root_is_shown_not_overridden(cli):
    ran = cli.run([DONE], one_agent(permissions="full")).exits(1)
    assert "cannot be used with root" in ran.err


@only("claude")
def test_read_only_holds_when_the_users_settings_allow_edits(cli, repo):
    (cli.home / ".claude").mkdir()
    (cli.home / ".claude/settings.json").write_text(json.dumps({"permissions": {"allow": ["Edit", "Write"]}}))
    cli.run([cli.write_turn(repo.dir / "made.txt", "hi"), DONE], one_agent(permissions="read-only")).exits(0)
    assert not (repo.dir / "made.txt").exists()


@only("copilot")
def test_an_inherited_allow_all_does_not_widen_the_mode(cli, repo):
    cli.env["COPILOT_ALLOW_ALL"] = "true"
    ran = cli.run([cli.shell_turn("git commit --allow-empty -m made"), DONE], one_agent()).exits(1)
    assert ran.error["type"] == "PermissionDeniedError"
    assert "made" not in repo.git("log")


@only("gemini")
@pytest.mark.parametrize("permissions", ["read-only", "edit"])
def test_gemini_cannot_gain_a_shell_through_plan_mode(cli, repo, permissions):
    turns = [
        {"tool": ["enter_plan_mode", {"reason": "plan first"}]},
        {"tool": ["exit_plan_mode", {"plan_filename": "plan.md"}]},
        cli.shell_turn("echo hi > made.txt"),
        DONE,
    ]
    ran = cli.run(turns, one_agent(permissions=permissions, on_denied="warn")).exits(0)
    assert "denied enter_plan_mode" in ran.err
    assert not (repo.dir / "made.txt").exists()


@only("gemini")
def test_an_answer_that_gemini_cuts_off_as_a_loop_is_no_success(cli):
    assert "Loop detected" in cli.run([{"text": "the same words again. " * 3000}], one_agent()).exits(1).err


@only("gemini")
def test_geminis_own_policies_still_hold(cli, repo):
    (cli.home / ".gemini/policies").mkdir()
    (cli.home / ".gemini/policies/own.toml").write_text(
        '[[rule]]\ntoolName = "write_file"\ndecision = "deny"\npriority = 5\n'
    )
    cli.run([cli.write_turn(repo.dir / "made.txt", "hi"), DONE], one_agent()).exits(1)
    assert not (repo.dir / "made.txt").exists()


@only("opencode", "codex")
def test_the_agent_works_in_the_nodes_cwd(cli, repo):
    os.mkdir(repo.dir / "sub")
    cli.env["PWD"] = str(repo.dir)
    cli.run([cli.shell_turn("echo hi > made.txt"), DONE], one_agent(permissions="full", cwd="sub")).exits(0)
    assert (repo.dir / "sub/made.txt").exists()


def test_doctor_reads_the_version_and_calls_no_model(cli):
    lines = cli.sandrun([{"text": "Hello."}], "doctor").exits(0).out.splitlines()
    assert [cli.name, "ok"] in [line.split()[:2] for line in lines] and cli.requests == []


@only("codex")
def test_the_agents_commands_keep_the_nodes_path(cli, repo):
    repo.program("own-tool", "echo found-on-the-path")
    (cli.home / ".bash_profile").write_text("PATH=/usr/bin:/bin\n")
    cli.run([cli.shell_turn("own-tool"), DONE], one_agent(permissions="full")).exits(0)
    assert "found-on-the-path" in cli.requests[-1]
