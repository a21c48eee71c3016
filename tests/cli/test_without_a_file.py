"""`-p` and its flags, and inputs from stdin."""

import random
import shutil

import pytest
import yaml

from sandrun import limits
from sandrun.workflow.document import Document, as_yaml
from tests.support.agents import calls, fake_claude
from tests.support.moving import elsewhere, publish
from tests.support.project import CLIS, SCRIPTS

CLAUDE = ("--agent", "claude", "--json")
ECHO = ("--agent", "echo", "--json")
COUNTS = "open('count', 'w').write(str(call_number)); answer('Done.')"
FAILS_ONCE = "call_number > 1 or fail('Overloaded', 529); open('fix', 'w').write('x'); answer('Done.')"
TOKEN = "ghp_" + "a1B2c3D4e5" * 3 + "f6G7h8"


def piping(project, data, *arguments):
    (project.side / "stdin").write_bytes(data)
    return project.shell(" ".join(['cat "$SIDE/stdin" | sandrun', *arguments]))


def test_a_check_brings_rounds_and_no_file_is_left(repo):
    fake_claude(repo, COUNTS)
    ran = repo.sandrun("run", "-p", "Count.", "--check", "echo seen $(cat count); grep -q 2 count", *CLAUDE).exits(0)
    assert ran.output == "Done." and ["seen 1" in call["prompt"] for call in calls(repo)] == [False, True]
    assert repo.git("status", "--short") == "?? count\n"


@pytest.mark.parametrize(("flags", "rounds"), [((), 3), (("--rounds", "1"), 1)])
def test_rounds_run_out(repo, flags, rounds):
    fake_claude(repo, COUNTS)
    ran = repo.sandrun("retry", "-p", "Count.", "--check", "false", *flags, *CLAUDE).exits(1)
    assert (ran.error["type"], len(calls(repo))) == ("RepeatLimitError", rounds)


@pytest.mark.parametrize(("flag", "is_merged"), [("--worktree", False), ("--merge", True)])
def test_a_worktree_is_committed_with_the_prompt(repo, flag, is_merged):
    fake_claude(repo, COUNTS)
    ran = repo.sandrun("run", "-p", "Count {{ it }}", "--check", "test -e count", flag, *CLAUDE).exits(0)
    branch = "main" if is_merged else ran.json["worktrees"][0]["branch"]
    assert repo.git("log", "-1", "--format=%s", branch) == "Count {{ it }}\n"
    assert (repo.dir / "count").exists() == is_merged


@pytest.mark.parametrize("command", ["run", "retry"])
@pytest.mark.parametrize(
    "prompt", ["{{ 7 * 7 }} {% raw %} ${{ x }} {# y #}", "@notes.md", "--help", "/a: b # c\r\n\té\x85 ", "null"]
)
def test_the_prompt_is_plain_text(project, command, prompt):
    project.write("notes.md", "Not meant.")
    assert project.sandrun(command, "-p", prompt, *ECHO).exits(0).output == prompt


def test_inputs_follow_the_prompt_under_their_names(project):
    project.write("a.txt", "from a file")
    inputs = "-i the-diff=@- -i items=@a.txt -i word=@@-"
    ran = piping(project, b"+{{ x }}", "run -p Review.", inputs, *ECHO).exits(0)
    assert (
        ran.output
        == "Review.\n\n<the-diff>\n+{{ x }}\n</the-diff>\n\n<items>\nfrom a file\n</items>\n\n<word>\n@-\n</word>"
    )


@pytest.mark.parametrize("command", ["run", "retry"])
def test_stdin_is_not_read_unasked(project, command):
    assert (
        project.shell(f"echo kept | {{ sandrun {command} -q -p Hi --agent echo; cat; }}").exits(0).out == "Hi\nkept\n"
    )


@pytest.mark.slow
def test_stdin_fills_a_typed_or_empty_input_of_a_file(project):
    project.write(
        "flow.yaml", "inputs: {n: {type: integer, default: 0}, s: {default: x}}\nnodes: {a: {value: '{{ inputs }}'}}"
    )
    assert piping(project, b"42\n", "run flow.yaml --json -i n=@-").exits(0).output == {"n": 42, "s": "x"}
    assert piping(project, b"", "retry flow.yaml --json -i s=@-").exits(0).output == {"n": 0, "s": ""}


@pytest.mark.slow
@pytest.mark.parametrize("command", ["run", "retry"])
def test_stdin_at_and_past_its_limit(project, command):
    fake_claude(project, "answer(str(prompt.count('z')))")
    line = f"{command} -p Count -i text=@-"
    assert piping(project, b"z" * limits.VALUE_BYTES, line, *CLAUDE).exits(0).output == str(limits.VALUE_BYTES)
    assert (
        "stdin is larger than the limit of 16 MiB" in project.shell(f"yes | sandrun {line} --agent claude").exits(2).err
    )
    piping(project, b"z" * (limits.VALUE_BYTES + 1), line, *CLAUDE).exits(2)
    assert len(calls(project)) == 1


@pytest.mark.parametrize(
    ("data", "arguments", "cause"),
    [
        (b"", "run", "give a workflow FILE, or a task"),
        (b"", "retry flow.yaml --check true", "--check goes with -p"),
        (b"", "run -p Fix --merge main", "`main` is left over"),
        (b"", "run -p ' '", "-p is empty"),
        (b"", r"run -p $'\xff'", "-p is not UTF-8"),
        (b"", "retry -p Fix --check ''", "--check is empty"),
        (b"", "run -p Fix --check false --check true", "--check is given more than once"),
        (b"", "run -p Fix --rounds 2", "--rounds goes with --check"),
        (b"", "run -p Fix --check true --rounds 10001", "--rounds"),
        (b"", "run -p Fix -i prompt=x", "the input that -p sets"),
        (b"", "run -p Fix -i 'a }}=x'", "not a valid name"),
        (b"\n", "retry -p Fix -i diff=@-", "stdin is empty"),
        (b"x", "run -p Fix -i a=@- -i b=@-", "stdin can fill only one input"),
        (b"\x89PNG\r\n\x1a\n\0\0", "run -p Fix -i a=@-", "stdin is not UTF-8"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(project, data, arguments, cause):
    assert cause in piping(project, data, arguments, "--agent echo").exits(2).err
    assert not project.run_folders


def test_the_agent_is_the_flags_the_settings_or_the_only_one(project):
    fake_claude(project, "answer('From claude.')")
    for program in ("bash", "git"):
        (project.bin / program).symlink_to(shutil.which(program))
    env = {"PATH": f"{project.bin}:{SCRIPTS}"}
    assert "several agents are installed (claude, codex" in project.sandrun("run", "-p", "Hi", env=env).exits(2).err
    for cli in CLIS[1:]:
        (project.bin / cli).unlink()
    assert project.sandrun("run", "-p", "Hi", env=env).exits(0).out == "From claude.\n"
    project.write(".sandrun/settings.yaml", "defaults: {agent: echo}")
    assert project.sandrun("run", "-p", "Hi", env=env).exits(0).out == "Hi\n"
    assert project.sandrun("run", "-p", "Hi", *CLAUDE, env=env).exits(0).output == "From claude."
    shutil.rmtree(project.dir / ".sandrun")
    (project.bin / "claude").unlink()
    assert "no agent CLI is installed" in project.sandrun("run", "-p", "Hi", env=env).exits(2).err


@pytest.mark.slow
def test_a_dry_run_prints_a_file_that_does_the_same(repo):
    fake_claude(repo, COUNTS)
    flags = ["-p", "Count {{ x }}:\n  'so' #1", "--check", "test -e count # ${#a}", "--merge", "--agent", "claude"]
    printed = repo.sandrun("run", *flags, "-i", "a=b", "--model", "opus", "--dry-run").exits(0).out
    assert not repo.run_folders and yaml.safe_load(printed)["nodes"]["task"]["repeat"] == {"max": 3}
    repo.run(printed, "-i", "a=b").exits(0)
    repo.sandrun("run", *flags, "-i", "a=b", "--model", "opus").exits(0)
    from_file, from_flags = calls(repo)
    assert from_file["prompt"].splitlines()[:6] == from_flags["prompt"].splitlines()[:6]
    assert "--model=opus" in from_file["argv"] and (repo.dir / "count").read_text() == "2"


def test_any_text_comes_through_the_generated_yaml_unchanged():
    pieces = [*" \t\r\n#:,-?|>&*!%@`'\"\\{}[]~a1é\x1b\x7f\x85\xa0\u2028\ufeff😀", "null", "---", "<<", "1e3", "0x1"]
    chance = random.Random(0)
    for _ in range(2000):
        text = "".join(chance.choices(pieces, k=chance.randint(1, 6)))
        document = Document(as_yaml({"task": {"check": text, "default": text}}), "generated")
        assert (document.root, document.problems) == ({"task": {"check": text, "default": text}}, [])


def test_a_resume_runs_the_check_again_and_not_the_agent(repo):
    fake_claude(repo, COUNTS)
    flags = ["-p", "Count.", "--check", "switch green", "--rounds", "1", *CLAUDE]
    repo.sandrun("run", *flags).exits(1)
    repo.flip("green")
    assert repo.resume("--events", repo.write("../side/events", "")).exits(0).json["attempt"] == 2
    assert len(calls(repo)) == 1 and "repeat the run's command" in repo.resume().exits(2).err


def test_resume_finds_the_run_of_the_same_prompt_and_takes_new_flags(repo):
    fake_claude(repo, COUNTS)
    first = repo.sandrun("run", "-p", "One.", "--check", "false", "--rounds", "1", *CLAUDE).exits(1)
    other = repo.sandrun("run", "-p", "Two.", "--resume", *ECHO).exits(0)
    again = repo.sandrun("run", "-p", "One.", "--check", "switch green", "--rounds", "1", "--resume", *CLAUDE).exits(1)
    assert first.json["run_id"] == again.json["run_id"] != other.json["run_id"]
    repo.flip("green")
    repo.sandrun("resume", first.json["run_id"]).exits(0)


@pytest.mark.slow
def test_retry_gives_every_attempt_a_prompt_and_stdin_that_the_record_lacks(repo):
    fake_claude(repo, FAILS_ONCE)
    task = f"-p '@use https://me:hunter2hunter2@example.invalid' -i api_token=@- --check 'test -n {TOKEN}'"
    ran = piping(repo, TOKEN.encode(), "retry --backoff 0", task, *CLAUDE).exits(0)
    first, second = (call["prompt"] for call in calls(repo))
    assert first.startswith("@use https://me:hunter2hunter2@") and TOKEN in first
    assert first.partition("</api_token>")[0] == second.partition("</api_token>")[0]
    assert not any(secret in repo.everything_recorded() + ran.out + ran.err for secret in (TOKEN, "hunter2"))


@pytest.mark.slow
def test_a_secret_of_the_settings_is_neither_recorded_nor_printed_and_comes_back(repo):
    fake_claude(repo, FAILS_ONCE)
    repo.write(".sandrun/settings.yaml", "secrets: [WORD]")
    env = {"WORD": "open-sesame"}
    flags = ["-p", "Say open-sesame", "--check", "mark open-sesame", *CLAUDE]
    printed = repo.sandrun("run", *flags, "--dry-run", env=env).exits(0).out
    repo.sandrun("run", *flags, env=env).exits(1)
    repo.resume().exits(2)
    repo.resume(env=env).exits(0)
    assert repo.marks == ["open-sesame"] and calls(repo)[1]["prompt"].startswith("Say open-sesame")
    assert "open-sesame" not in printed + repo.everything_recorded()


@pytest.mark.slow
def test_it_moves_to_another_machine_with_its_workflow(repo):
    fake_claude(repo, COUNTS)
    publish(repo)
    repo.sandrun("run", "-p", "Count.", "--check", "switch green", "--rounds", "1", "--merge", *CLAUDE).exits(1)
    repo.sandrun("export", "last", "-o", repo.side / "run.zip").exits(0)
    there = elsewhere(repo)
    said = there.sandrun("import", repo.side / "run.zip").exits(0).err
    assert "check: switch green" in said and "warning" not in said
    repo.flip("green")
    there.resume().exits(0)
    assert (there.dir / "count").read_text() == "1"
