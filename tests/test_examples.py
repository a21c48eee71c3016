"""Each file in workflows/, run with stand-ins for the agents. hello.yaml is run in cli/test_run.py."""

import json
import re
import shutil
import textwrap

import pytest
import yaml

from tests.support.agents import SIGNAL, calls, fake_claude
from tests.support.project import FIXTURES, ROOT, WORKFLOWS
from tests.support.server import reply

EXAMPLES = [file for file in WORKFLOWS.rglob("*.yaml") if not file.stem.endswith(".test")]


def run(project, name, *inputs, command=("run",), **options):
    flags = [word for assignment in inputs for word in ("-i", assignment)]
    return project.sandrun(*command, WORKFLOWS / f"{name}.yaml", "--json", *flags, **options)


@pytest.mark.slow
def test_each_has_cases_that_pass_reach_every_node_and_end_both_ways(project):
    out = project.sandrun("test", WORKFLOWS).exits(0).out
    assert "no case reached" not in out and len(EXAMPLES) >= 10
    for example in EXAMPLES:
        file = example.with_suffix(".test.yaml")
        fails = {"error" in case["expect"] for case in yaml.safe_load(file.read_text())["cases"].values()}
        assert file.name in out and fails == {True, False}, file


class TestSupportReply:
    def run(self, project, server, draft, tidy):
        fake_claude(project, f"({draft}) if call_number == 1 else ({tidy})")
        inputs = ["question=Can I get a refund?", f"articles={WORKFLOWS / 'help-articles'}"]
        return run(project, "support-reply", *inputs, env={"TICKETS_URL": server.url})

    def test_when_all_goes_well(self, project, server):
        ran = self.run(
            project, server, """answer('{"text": "yes u can", "confidence": 0.9}')""", "answer('Yes.')"
        ).exits(0)
        assert ran.output == {"reply": "Yes.", "needs_review": False, "ticket_filed": True}
        assert "within 30 days" in calls(project)[0]["prompt"] and "Forgot password" not in calls(project)[0]["prompt"]
        assert json.loads(server.requests[0].body) == {
            "question": "Can I get a refund?",
            "reply": "Yes.",
            "needs_review": False,
        }

    def test_when_all_that_may_fail_does(self, project, server):
        server.routes["/"] = reply(500)
        ran = self.run(project, server, """answer('{"text": "yes u can"}')""", "fail('busy')").exits(0)
        assert ran.output == {"reply": "yes u can", "needs_review": True, "ticket_filed": False}

    def test_without_a_reply_it_stops(self, project, server):
        assert self.run(project, server, "fail('busy')", "None").exits(1).error["node"] == "reply"
        assert server.requests == []


def test_backup_model(project):
    fake_claude(project, "retry(529, 30_000); hang()")
    (project.side / "stream").write_text(json.loads((FIXTURES / "transcripts/codex/tool.json").read_text())["stdout"])
    project.program("codex", 'cat "$SIDE/stream"')
    assert run(project, "backup-model", "text=A text.").exits(0).output == {
        "summary": "Hello from the mock.",
        "written_by": "codex",
    }


@pytest.mark.parametrize(
    ("second_try", "output"), [("answer('Cold all day.')", "Cold all day."), ("hang()", "Made to last.")]
)
@pytest.mark.slow
def test_retry_then_degrade(project, second_try, output):
    fake_claude(project, f"hang() if call_number == 1 else {second_try}")
    ran = run(project, "retry-then-degrade", "product=a bottle", command=("retry", "--backoff", "0")).exits(0)
    assert (ran.output, len(calls(project))) == (output, 2)


def test_fix_until_green(repo):
    fake_claude(repo, "open('tracked.txt', 'w').write(str(40 + call_number)); answer('Done.')")
    run(
        repo, "fix-until-green", "task=Wrong number.", "test=echo got $(cat tracked.txt) >&2; grep -q 42 tracked.txt"
    ).exits(0)
    assert ["got 41" in call["prompt"] for call in calls(repo)] == [False, True]


class TestBacklog:
    TICK = """
        todo = open("TODO.md").read().replace("[ ]", "[x]", 1)
        open("TODO.md", "w").write(todo)
    """

    def run(self, repo, *steps):
        """Straight after `init`, whose files are not committed."""
        repo.write("TODO.md", "# To do\n- [ ] one\n  * [ ] -two $(three)\n")
        repo.commit()
        repo.sandrun("init", "--template", "backlog").exits(0)
        fake_claude(repo, "\n".join(map(textwrap.dedent, steps)))
        return repo.sandrun("run", "backlog.yaml", "--json", "-i", "test=touch junit.xml; grep original tracked.txt")

    @pytest.mark.slow
    def test_each_task_is_a_commit_that_holds_nothing_else(self, repo):
        self.run(repo, self.TICK, "answer(f'Do task {call_number}')").exits(0)
        assert repo.git("log", "-2", "--format=%s", "--name-only") == "Do task 2\n\nTODO.md\nDo task 1\n\nTODO.md\n"

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("work", "cause"),
        [
            ("open('tracked.txt', 'w').write(str(call_number))", "grep original tracked.txt` exited with code 1"),
            ("open('new.txt', 'w').write(str(call_number))", "TODO.md lacks the line - [x] one"),
            ("open('TODO.md', 'w').write(f'# {call_number}\\n- [x] one\\n')", "Lines were taken out of TODO.md"),
        ],
    )
    def test_it_does_not_take_the_agents_word(self, repo, work, cause):
        ran = self.run(repo, work, f"answer('All done.\\n{SIGNAL}')").exits(1)
        assert cause in ran.error["message"] and len(calls(repo)) == 3
        assert repo.git("log", "-1", "--format=%s") == "A change\n" and repo.git("diff") == ""

    def test_a_checklist_that_is_not_committed_costs_nothing(self, repo):
        repo.write("TODO.md", "- [ ] one\n")
        fake_claude(repo, "answer('Done.')")
        assert "Commit TODO.md first" in run(repo, "backlog").exits(1).err and calls(repo) == []


@pytest.mark.parametrize(("severity", "code"), [("minor", 0), ("blocking", 1)])
def test_review(repo, severity, code):
    repo.git("switch", "--quiet", "--create", "feature")
    repo.write("tracked.txt", "changed\n")
    repo.commit()
    script = f"""
        while len(open(os.environ["SIDE"] + "/calls").readlines()) < 3: time.sleep(0.01)
        severity = "{severity}" if "security" in prompt else "minor"
        finding = dict(severity=severity, file="tracked.txt", line=1, problem="Hm.")
        findings = [] if "correctness" in prompt else [finding]
        answer("My review:\\n```json\\n" + json.dumps(dict(findings=findings)) + "\\n```")
    """
    fake_claude(repo, script)
    ran = run(repo, "review").exits(code)
    report = f"# Review against main\n\n- **{severity}** tracked.txt:1: Hm.\n- **minor** tracked.txt:1: Hm."
    assert report == ran.output if code == 0 else report in ran.err
    assert all("+changed" in call["prompt"] and "dontAsk" in call["argv"] for call in calls(repo))


def test_issue_to_pull_request(repo):
    repo.git("init", "--quiet", "--bare", repo.side / "origin.git")
    repo.git("remote", "add", "origin", repo.side / "origin.git")
    issue = json.dumps({"title": "--Fix $(this)", "body": "It should be 42."})
    (repo.side / "issue").write_text(issue)
    gh = 'if [ "$1" = issue ]; then cat "$SIDE/issue"; else mark "$@" "$(cat)"; echo https://example.invalid/pull/1; fi'
    repo.program("gh", gh)
    fake_claude(
        repo, "call_number > 1 and open('tracked.txt', 'w').write(str(39 + call_number)); answer('The change.')"
    )
    ran = run(repo, "issue-to-pr", "issue=7", "test=grep -q 42 tracked.txt").exits(0)
    assert ran.output == "https://example.invalid/pull/1"
    assert repo.marks == ["pr create --head=issue-7 --title=--Fix $(this) --body-file=- The change.", "", "Closes #7."]
    assert repo.git("--git-dir", repo.side / "origin.git", "show", "issue-7:tracked.txt") == "42"


def test_a_fix_by_hand_before_the_pull_request_is_checked_and_pushed(repo):
    repo.git("init", "--quiet", "--bare", repo.side / "origin.git")
    repo.program("gh", """test "$1" = pr || echo '{"title": "Fix", "body": ""}'""")
    fake_claude(repo, "call_number > 1 and open('tracked.txt', 'w').write('42'); answer('The change.')")
    assert run(repo, "issue-to-pr", "issue=7", "test=mark; grep -q 42 tracked.txt").exits(1).error["node"] == "push"
    repo.git("remote", "add", "origin", repo.side / "origin.git")
    repo.write("tracked.txt", "42, by hand")
    repo.resume().exits(0)
    assert repo.git("--git-dir", repo.side / "origin.git", "show", "issue-7:tracked.txt") == "42, by hand"
    assert (len(calls(repo)), len(repo.marks)) == (2, 2)


@pytest.mark.slow
def test_parallel_tasks(repo):
    script = """
        if "Split this goal" in prompt:
            answer(json.dumps([dict(title=f"Add {name}", details="Do it well.") for name in ("ant", "bee", "cat")]))
        elif "Review this change" in prompt:
            answer(json.dumps(dict(approved="+draft" not in prompt, comments="Finish the draft.")))
        else:
            name = prompt.split("Add ")[1].split()[0]
            assert not any(os.path.exists(other) for other in {"ant", "bee", "cat"} - {name})
            while len(open(os.environ["SIDE"] + "/calls").readlines()) < 4: time.sleep(0.01)
            open(name, "w").write("draft\\n" if name == "bee" and "Finish the draft" not in prompt else "done\\n")
            answer("Done.")
    """
    fake_claude(repo, script)
    ran = run(repo, "parallel-tasks", "goal=Add animals.", "test=touch junit.xml").exits(0)
    assert ran.output == "Merged: Add ant; Add bee; Add cat"
    assert [(repo.dir / name).read_text() for name in ("ant", "bee", "cat")] == ["done\n"] * 3
    assert not (repo.dir / "junit.xml").exists()
    assert sorted(repo.git("log", "--no-merges", "--format=%s").splitlines())[1:] == ["Add ant", "Add bee", "Add cat"]
    assert sorted(ran.nodes["review"]["runs"]) == ["review[0]#1", "review[1]#1", "review[1]#2", "review[2]#1"]


@pytest.mark.slow
def test_parallel_tasks_that_pass_only_one_by_one_get_another_round(repo):
    script = """
        if "Split this goal" in prompt:
            answer(json.dumps([dict(title=f"Add {name}", details="") for name in ("ant", "bee")]))
        elif "Review this change" in prompt:
            answer(json.dumps(dict(approved=True, comments="")))
        else:
            while len(open(os.environ["SIDE"] + "/calls").readlines()) < 3: time.sleep(0.01)
            open(prompt.split("Add ")[1].split()[0] + ".port", "w").write("81\\n" if "it failed" in prompt else "80\\n")
            answer("Done.")
    """
    fake_claude(repo, script)
    run(repo, "parallel-tasks", "goal=Add animals.", 'test=test -z "$(sort *.port | uniq -d)"').exits(0)
    assert sorted(file.read_text() for file in repo.dir.glob("*.port")) == ["80\n", "81\n"]


def test_container(repo, engine):
    """No registry is at hand, so the base is a local image whose `npm` installs a scripted claude."""
    repo.sandrun("init", "ci/box.yaml", "--template", "container").exits(0)
    npm = 'test "$*" = "install --global @anthropic-ai/claude-code" && cp /package /usr/local/bin/claude'
    repo.write("ci/container/npm", f"#!/bin/sh\n{npm}\n").chmod(0o755)
    package = shutil.copy(ROOT / "tests/benchmarks/claude", repo.dir / "ci/container/package")
    repo.edit("case $task", 'echo "$task" > made; git add made; git commit -qm own\ncase $task', package)
    file = repo.dir / "ci/container/Containerfile"
    base = f"FROM {engine['image']}\nCOPY npm /usr/bin/\nCOPY package /"
    file.write_text(re.sub(r"(?m)^FROM .*", base, file.read_text()))
    repo.edit("type: podman", f"type: {engine['type']}", "ci/box.yaml")
    repo.commit()
    ran = repo.sandrun("run", "ci/box.yaml", "--json", "-i", "task=Something", "-i", "test=test -e made -a -e /package")
    assert (ran.exits(0).output, repo.git("show", "main:made")) == ("Done.", "Something\n")
    assert "Removed 1 image" in repo.sandrun("clean", "--keep", "0").exits(0).out
