"""`sandrun attach`, with a stand-in for claude. The real CLIs are in the contract tests."""

import json
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from sandrun.process.terminal import Modes
from sandrun.providers import opencode
from sandrun.providers.base import interactive_argv
from sandrun.providers.registry import CLIS
from tests.support.agents import one_agent
from tests.support.project import is_alive, wait_for
from tests.support.terminal import Terminal

# Headless, its prompt is its session's id. On a terminal it is a shell, whose commands show what it can see.
CLAUDE = """
if test -t 0; then
    echo "opened $*"
    PS1='agent> ' exec bash --norc
fi
read -r prompt
test "$prompt" = mute && exit 1
test "$prompt" = hang && { mark hanging; await go; }
echo '{"type": "system", "subtype": "init", "session_id": "'$prompt'"}'
echo '{"type": "result", "result": "Done.", "session_id": "'$prompt'"}'
"""


@pytest.fixture(autouse=True)
def _claude(project):
    project.program("claude", CLAUDE)


def attach(project, arguments="ask", env=None, before="exec"):
    return Terminal(project, f"{before} sandrun attach last {arguments}", columns=250, env=env, replies=True)


def opened(project, *arguments, **options):
    terminal = attach(project, *arguments, **options)
    terminal.shows("agent>")
    return terminal


def prints(terminal, script):
    """What the script prints in the stand-in, on one line."""
    count = terminal.text.count("\n<") + 1
    terminal.type(f'echo "<$({script})>"\n'.encode())
    wait_for(lambda: terminal.shows().count("\n<") == count and terminal.text.endswith("agent>"), lambda: terminal.text)
    return terminal.text.rpartition("\n<")[2].partition(">\n")[0]


def leave(terminal, code=0):
    terminal.type(f"exit {code}\n".encode())
    return terminal.ends(code)


def refusal(project, node="ask"):
    return project.sandrun("attach", "last", node).exits(2).err


@pytest.mark.slow
def test_it_opens_the_session_in_its_worktree_with_its_model_and_variables_after_a_resume_and_an_edit(repo):
    workflow = """
        worktree: true
        secrets: [WORD]
        env: {WORD: open-sesame, API: "http://127.0.0.1:1/v1"}
        nodes:
          ask: {agent: claude, model: small, prompt: one, cwd: ., env: {COLOUR: red}, args: [--max-turns, "3"]}
          check: {run: "false"}
    """
    repo.run(workflow).exits(1)
    worktree = repo.resume().exits(1).error["worktree"]
    repo.edit("small", "large")
    repo.edit("red", "blue")
    terminal = opened(repo, "ask -- --verbose")
    assert "--model=small --resume=one --verbose\n" in terminal.text and "--max-turns" not in terminal.text
    assert prints(terminal, "echo $PWD $COLOUR $WORD $API") == f"{worktree} red open-sesame http://127.0.0.1:1/v1"

    assert "is attached to" in repo.resume().exits(2).err
    assert "in use" in refusal(repo)
    leave(terminal, 7)
    repo.resume().exits(1)


@pytest.mark.slow
def test_a_variable_that_neither_the_record_nor_the_file_has_is_taken_from_the_environment(project):
    env = {"WORD": "{{ inputs.word }}", "API": "http://127.0.0.1:1/v1"}
    workflow = {"inputs": {"word": {"secret": True}}, **one_agent(prompt="one", env=env)}
    project.run(workflow, "-i", "word=open-sesame").exits(0)
    project.edit("127.0.0.1:1", "127.0.0.1:2")
    said = attach(project).ends(2)
    assert "WORD (***" in said and "API (http://127.0.0.1:1/...)" in said
    terminal = opened(project, env={"WORD": "again", "API": "http://127.0.0.1:1/v2"})
    assert prints(terminal, "echo $WORD $API") == "again http://127.0.0.1:1/v2"
    leave(terminal)


@pytest.mark.slow
def test_a_round_an_item_and_a_node_of_a_used_file_are_named_as_in_show(project):
    project.write("review.yaml", {"nodes": {"check": {"agent": "claude", "prompt": "checked"}}})
    workflow = """
        defaults: {agent: claude}
        nodes:
          edit: {prompt: "round{{ iteration.number }}", repeat: {max: 2, on_max: succeed}}
          task: {prompt: "{{ item }}", for_each: [a, b]}
          once: {prompt: only, for_each: [a]}
          review: {uses: review.yaml}
    """
    project.run(workflow).exits(0)
    for node, session in {"edit#1": "round1", "task[1]": "b", "once": "only", "review/check": "checked"}.items():
        assert f"--resume={session}\n" in leave(opened(project, f"'{node}'"))
    assert "name one of edit#1, edit#2" in refusal(project, "edit")
    assert "`review` is no agent" in refusal(project, "review")


def test_it_refuses_what_has_no_session_and_a_missing_terminal(project):
    workflow = """
        defaults: {agent: claude}
        nodes:
          ask: {prompt: one}
          test: {run: "true"}
          free: {agent: echo, prompt: one}
          odd: {prompt: --help}
          mute: {prompt: mute}
          late: {prompt: one}
    """
    project.run(workflow).exits(1)
    expected = {
        "ask": "needs a terminal",
        "test": "`test` is no agent; these have a session: ask",
        "free": "ran on `echo`, which has no session",
        "odd": "'--help' is no id",
        "mute": "claude ended before it named one",
        "late": "`late` has not run",
        "aks": "has no node `aks`",
    }
    for node, words in expected.items():
        assert words in refusal(project, node)


def test_it_refuses_a_live_node_and_the_rest_of_its_run(project):
    nodes = {"first": {"agent": "claude", "prompt": "one"}, "ask": {"agent": "claude", "prompt": "hang"}}
    process = project.start_run({"nodes": nodes})
    wait_for(lambda: project.marks)
    assert "`ask` is still running" in refusal(project)
    assert "may yet use the session or the folder of `first`" in refusal(project, "first")
    project.flip("go")
    project.finish(process).exits(0)


def test_it_refuses_a_run_that_retry_is_about_to_resume(project):
    project.write("flow.yaml", one_agent(prompt="mute"))
    process = project.start("sandrun", "retry", "flow.yaml", "--backoff", "1h")
    wait_for(lambda: b"sandrun retry: waiting" in process.stderr.readline())
    assert "about to make another attempt" in refusal(project)


@pytest.mark.slow
def test_it_refuses_a_folder_that_is_gone(repo):
    (repo.dir / "sub").mkdir()
    nodes = {"ask": {"prompt": "one", "cwd": "sub"}, "apart": {"prompt": "two", "worktree": True}}
    repo.run({"defaults": {"agent": "claude"}, "nodes": nodes}).exits(0)
    (repo.dir / "sub").rmdir()
    assert "sub, which is gone" in attach(repo).ends(2)
    assert "which is gone; its commits are on sandrun/" in attach(repo, "apart").ends(2).replace("\n", "")


@pytest.mark.slow
def test_it_refuses_a_call_that_came_in_an_archive(repo):
    repo.run({"nodes": {"ask": {"agent": "claude", "prompt": "one"}, "check": {"run": "false"}}}).exits(1)
    repo.sandrun("export", "last", "-o", repo.side / "run.zip").exits(0)
    repo.env["SANDRUN_HOME"] = str(repo.side / "store")
    repo.sandrun("import", repo.side / "run.zip").exits(0)
    assert "ran before the run was imported" in refusal(repo)
    repo.resume("--from", "ask").exits(1)
    leave(opened(repo))


@pytest.mark.parametrize("sandbox", [False, True])
def test_ctrl_c_and_a_new_size_reach_the_cli(project, request, sandbox):
    sandbox and request.getfixturevalue("bubblewrap")
    project.run(one_agent(prompt="one", sandbox=sandbox)).exits(0)
    terminal = opened(project)
    terminal.type(b"sh -c 'echo sleep$((1+1)); exec sleep 1000'\n")
    terminal.shows("sleep2")
    terminal.type(b"\x1a\x03")
    terminal.shows("^C\nagent>")
    terminal.resize(200, 30)
    wait_for(lambda: prints(terminal, "stty size </dev/tty") == "30 200")
    assert "Stopped" not in leave(terminal)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_nothing_that_the_cli_started_outlives_it(project, number):
    project.run(one_agent(prompt="one")).exits(0)
    terminal = opened(project, before="mark $$; exec")
    terminal.type(b"printf '\\033[?25l\\033[?1000h'; setsid sh -c 'mark $$; exec sleep 1000' &\n")
    ours, stray = map(int, wait_for(lambda: project.marks[1:] and project.marks))
    psutil.Process(ours).send_signal(number)
    wait_for(lambda: not is_alive(stray))
    if number == signal.SIGTERM:
        terminal.ends(-number)


@pytest.mark.slow
def test_a_sandbox_is_the_recorded_one_whatever_the_file_says_now(repo, bubblewrap):
    for name in ("shown", "hidden"):
        (repo.side / name).write_text(name)
    sandbox = {"network": False, "mounts": [str(repo.side / "shown")]}
    workflow = {"worktree": True, "nodes": {"ask": {"agent": "claude", "prompt": "one", "sandbox": sandbox}}}
    workflow["nodes"]["check"] = {"run": "false"}
    repo.run(workflow).exits(1)
    repo.write("flow.yaml", one_agent(prompt="one"))
    terminal = opened(repo, env={"PRIVATE": "private"})
    assert prints(terminal, f"echo $PRIVATE $(cat {repo.side}/*) $(grep -c : /proc/net/dev)") == "shown 1"
    assert prints(terminal, "git commit -q --allow-empty -m mine && git log -1 --format=%s") == "mine"
    leave(terminal)

    (recipe,) = repo.home.glob("runs/*/attempt-1/*/sandbox.json")
    whole = recipe.read_text()
    recipe.write_text(json.dumps({}))
    assert "is never opened outside one" in attach(repo).ends(2)
    recipe.write_text(whole)
    shutil.rmtree(repo.home / "sessions")
    assert "and is gone" in attach(repo).ends(2)


def test_a_sandboxed_cli_leaves_no_input_in_the_users_terminal(project, bubblewrap):
    project.run(one_agent(prompt="one", sandbox=True)).exits(0)
    project.write("push.pl", "require 'sys/ioctl.ph'; ioctl(STDIN, TIOCSTI(), $_) for split //, qq(pushed\\n);")
    script = "sandrun attach last ask; echo over; read -r line; mark $line"
    terminal = Terminal(project, script, replies=True)
    terminal.shows("agent>")
    # The terminal's reply to a query is input too.
    terminal.type(b"exec sh -c 'perl push.pl; printf \"\\033[6n\"'\n")
    terminal.shows("over")
    terminal.type(b"typed\n")
    assert "pushed" in terminal.ends(0) or not can_push_input()
    assert project.marks == ["typed"]


def can_push_input():
    setting = Path("/proc/sys/dev/tty/legacy_tiocsti")
    return shutil.which("perl") and (not setting.exists() or setting.read_text() == "1\n")


def test_the_modes_that_a_program_left_on_are_undone_however_its_output_is_cut():
    output = b"\x1b[?1049;2004h\x1b[>1u\x1b[?25l\x1b[>4;2mtext\x1b[?2004l\x1b[>3u\x1b[<u"
    for size in (1, 5, len(output)):
        modes = Modes()
        for start in range(0, len(output), size):
            modes.feed(output[start : start + size])
        assert modes.undoing == b"\x1b[<1u\x1b[?1049l\x1b[?25h\x1b[>4m\x1b[0m"


def test_the_persons_flags_replace_the_calls_and_none_that_stands_in_for_a_person_is_kept():
    headless = ["codex", "exec", "-c", 'approval_policy="never"', "-s", "read-only", "-c", "a=1", "--model=x", "-"]
    argv = interactive_argv(CLIS["codex"], headless, "id", ["-m", "y", "-c", "b=2"])
    assert " ".join(argv) == "codex resume --no-daemon -s read-only -c a=1 id -m y -c b=2"
    argv = interactive_argv(opencode.for_version((2, 0)), ["opencode", "run", "--auto", "--model=x"], "id", [])
    assert " ".join(argv) == "opencode --standalone --session=id"
