"""The report, `show` and the summary leave out nothing that a reader decides on."""

import json
import re
import shlex

import pytest

from tests.report.test_html import assert_links_lead_somewhere, page, words
from tests.support.project import is_alive, wait_for
from tests.support.tool_calls import fake_claude_with_tools

APPROVED_WORKTREE = (
    "nodes: {work: {worktree: {merge: true}, nodes: {edit: {agent: claude, prompt: Go}, ship: {ask: OK?}}}}"
)


def outcome(project):
    return words(page(project)).partition("Timeline")[0]


def shown(project, *arguments):
    return project.sandrun("show", "last", *arguments).exits(0).out


@pytest.mark.slow
@pytest.mark.parametrize("how", ["terminate", "kill"])
def test_a_question_has_the_edit_of_an_attempt_that_was_cut_off(repo, how):
    script = """
        if call_number == 1:
            open("tracked.txt", "w").write("never expires\\n")
            os.system(f"mark {os.getpid()}")
            hang()
        open("notes.md", "w").write("notes\\n")
        answer("Done.")
    """
    fake_claude_with_tools(repo, script)
    runner = repo.start_run(APPROVED_WORKTREE)
    (agent,) = wait_for(lambda: repo.marks)
    getattr(runner, how)()
    repo.finish(runner)
    wait_for(lambda: not is_alive(int(agent)))
    wait_for(lambda: repo.sandrun("show", "last", "--json").json["status"] != "running")
    waiting = repo.resume().exits(3)
    assert re.search(r"changed +notes.md, tracked.txt\n +diff +/\S+changes.diff", waiting.err)
    assert re.search(r"ship waits.*notes.md added \+1 .*tracked.txt \+1 -1 .*-original \+never expires", outcome(repo))
    assert re.search(r"notes.md \(new\)  \+1 -0\n +tracked.txt  \+1 -1", shown(repo, "ship"))
    repo.sandrun("answer", "last", "approve").exits(0)
    repo.resume().exits(0)
    assert repo.git("diff", "--name-only", "HEAD~").split() == ["notes.md", "tracked.txt"]


def test_a_question_in_the_checkout_has_the_runs_commits_and_none_of_the_users_files(repo):
    repo.write("diary.txt", "private\n")
    workflow = """
        nodes:
          side: {worktree: {merge: true}, run: echo landed > side.txt}
          edit: {run: "echo committed > tracked.txt; git commit -qam edit; echo loose > new.txt", check: touch made.log}
          ship: {ask: "Push?"}
    """
    (question,) = repo.run(workflow).exits(3).json["questions"]
    assert question["changes"] == "side.txt, new.txt, tracked.txt"
    assert re.search(r"\+landed.*\+loose.*-original \+committed", outcome(repo)) and "private" not in page(repo)


@pytest.mark.slow
def test_a_question_after_a_conflict_leaves_out_what_others_have_landed(repo):
    workflow = f"""
        nodes:
          work:
            worktree: {{merge: true}}
            repeat: {{max: 2}}
            check: "true"
            nodes:
              edit:
                run: |
                  echo mine > tracked.txt
                  cd {repo.dir}
                  test -e other.txt || {{ echo theirs | tee tracked.txt > other.txt; git add .; git commit -qm other; }}
              ship: {{ask: "Merge?"}}
    """
    repo.run(workflow).exits(3)
    repo.sandrun("answer", "last", "approve").exits(0)
    (question,) = repo.resume().exits(3).json["questions"]
    assert (question["node"], question["changes"]) == ("ship#2", "tracked.txt")
    assert "-theirs +mine" in outcome(repo)


@pytest.mark.slow
@pytest.mark.parametrize("lines", [10_000, 30_000])
def test_a_source_line_shows_beside_a_large_lock_file_with_gits_own_counts(repo, lines):
    repo.write(
        "package-lock.json", "".join(f'"node_modules/package-{n}": {{"version": "1.0.0"}},\n' for n in range(lines))
    )
    repo.commit()
    edit = "sed -i s/1.0.0/2.0.0/ package-lock.json; echo the-real-change > tracked.txt"
    repo.run({"nodes": {"edit": {"run": edit}, "ship": {"ask": "Push?"}}}).exits(3)
    assert f"{lines}\t{lines}\tpackage-lock.json" in repo.git("diff", "--numstat")
    for part in words(page(repo)).split("Timeline"):
        assert re.search(rf"package-lock.json[^+]* \+{lines:,} -{lines:,} .*-original \+the-real-change", part)
    assert f"package-lock.json  +{lines:,} -{lines:,}" in shown(repo, "edit")


def test_of_very_many_files_a_node_names_all_and_a_question_has_their_lines(repo):
    edit = "for n in $(seq 120); do echo x > f$n; done; echo the-real-change > tracked.txt; git add .; git commit -m x"
    repo.run({"nodes": {"edit": {"run": edit}, "ship": {"ask": "Push?"}}}).exits(3)
    question, nodes = words(page(repo)).split("Timeline")
    assert "+the-real-change" in question
    assert "tracked.txt Not shown: it is not among the first 100 files. +1 -1" in nodes


@pytest.mark.slow
def test_a_failed_tool_call_is_never_among_the_steps_left_out(project):
    script = """
        for number in range(400):
            use("Read", f"{number}.py", "a line of the code\\n" * 100)
            if number in (150, 250):
                use("Bash", "pytest", f"ImportError: cause {number}", is_error=True)
        answer("All is well.")
    """
    fake_claude_with_tools(project, script)
    project.run("nodes: {task: {for_each: [a], nodes: {edit: {agent: claude, prompt: Go}, test: {run: 'false'}}}}")
    text = words(page(project))
    assert re.search("steps left out.*cause 150.*100 steps left out.*cause 250.*steps left out", text)
    assert re.search(r"task\[0[^]]*\] 2 tool calls failed", text)


@pytest.mark.slow
def test_of_200_items_the_five_that_failed_have_their_whole_transcripts(project):
    script = """
        for number in range(16):
            use("Read", f"{number}.py", "a line of the code\\n" * 100)
            if number == 8 and int(prompt) % 40 == 0:
                use("Bash", "pytest", f"ImportError: cause {prompt.strip()}.", is_error=True)
        answer("All is well.")
    """
    fake_claude_with_tools(project, script)
    test = {"run": "test $((N % 40)) != 0", "env": {"N": "{{ item }}"}}
    nodes = {"edit": {"agent": "claude", "prompt": "{{ item }}"}, "test": test}
    project.run({"keep_going": True, "nodes": {"task": {"for_each": list(range(200)), "nodes": nodes}}}).exits(1)
    text = words(page(project))
    assert re.findall(r"cause (\d+)\.", text) == ["0", "40", "80", "120", "160"]
    assert text.count("steps left out") == 195 and "Items: 5 for a person, 195 succeeded" in text


@pytest.mark.parametrize(
    ("workflow", "reason"),
    [
        ("{max_attempts: 1, nodes: {a: {run: switch go}}}", "max_attempts of 1"),
        ("nodes: {a: {run: switch go, idempotent: false}}", "repeats a, which may have acted"),
        ("nodes: {a: {worktree: {}, nodes: {b: {run: switch go, idempotent: false}}}}", "repeats b"),
        ("nodes: {a: {run: 'true', idempotent: false, check: switch go}}", None),
        ("nodes: {a: {on_error: continue, nodes: {b: {run: exit 1, idempotent: false}}}, c: {run: switch go}}", None),
    ],
)
def test_the_suggested_resume_is_accepted_and_forces_only_if_it_must(repo, workflow, reason):
    printed, text = repo.run(workflow).exits(1).err, outcome(repo)
    (command,) = {re.search(r"sandrun (resume \w+( --force)?)", each)[1] for each in (printed, text)}
    assert ("--force" in command) == bool(reason)
    assert reason is None or (reason in printed and reason in text)
    repo.flip("go")
    repo.sandrun(*command.split()).exits(0)


def test_no_force_is_suggested_while_the_error_branch_of_an_act_waits(project):
    branch = {"branch": {"gate": {"ask": "Go on?"}}, "then": "recover"}
    waiting = project.run({"nodes": {"a": {"run": "false", "idempotent": False, "on_error": branch}}}).exits(3)
    assert "sandrun resume" in waiting.err and "--force" not in waiting.err + outcome(project)


def test_a_night_of_waits_says_where_the_time_went(project):
    fake_claude_with_tools(project, 'fail("API Error: 500", 500) if call_number == 1 else answer("Done.")')
    project.run("nodes: {edit: {agent: claude, prompt: Go}, ship: {ask: OK?}}").exits(1)
    project.resume().exits(3)
    project.sandrun("answer", "last", "approve").exits(0)
    project.resume().exits(0)
    events, attempts = project.events(), 0
    for event in events:
        attempts += event["type"] == "attempt_started"
        event["time"] = 22 * 3600 + 4 * 3600 * max(0, attempts - 1)
    (project.run_folders[0] / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    project.env["TZ"] = "UTC"
    text = words(page(project))
    assert re.search("started 1970-01-01 22:00:00 UTC, ended 1970-01-02 06:00:00 UTC Took 8h.* Waiting 8h", text)
    for told in (text, shown(project)):
        assert re.search(r"4h\w* from 1970-01-01 22:00:00, after AgentError \(server\) at edit", told)
        assert re.search(r"4h\w* from 1970-01-02 02:00:00, for an answer to ship", told)


@pytest.mark.parametrize("ending", ['answer("Done.", usd=0.5)', 'fail("API Error: 500", 500, usd=0.5)'])
def test_each_agent_of_a_list_has_its_transcript_and_its_cost(repo, ending):
    script = f"""
        use("Bash", f"make step-{{call_number}}", "ok")
        open(f"by-{{call_number}}.txt", "w").write("x\\n")
        fail("API Error: 500", 500) if call_number == 1 else {ending}
    """
    fake_claude_with_tools(repo, script)
    repo.run(
        "{providers: {spare: {command: [claude], format: claude}}, nodes: {edit: {agent: [claude, spare], prompt: Go}}}"
    )
    both = r"(?s)claude.*\$0.2500.*step-1.*spare, which took over.*\$0.5000.*step-2.*by-1.txt.*by-2.txt"
    assert re.search(both, words(page(repo)).partition("Nodes")[2]) and re.search(both, shown(repo, "edit"))
    assert "edit 2 200 0 $0.7500" in words(page(repo))
    assert re.search("(?s)step-1.*step-2", repo.sandrun("logs", "last").out)


def test_a_wait_for_a_turn_is_told_on_its_node(project):
    fake_claude_with_tools(project, 'os.system("await go"); answer("Done.")')
    each = {"for_each": ["a", "b"], "max_parallel": 2, "agent": "claude", "prompt": "Go"}
    runner = project.start_run({"limits": {"claude": {"max_parallel": 1}}, "nodes": {"each": each}})
    wait_for(lambda: "waiting for its turn" in project.everything_recorded())
    project.flip("go")
    project.finish(runner).exits(0)
    for told in (words(page(project)), shown(project, "each[1]")):
        assert re.search(r"waited +waiting for its turn under `limits.claude`.*\s+its turn came after", told)


def test_handled_failures_are_still_named_after_a_resume(project):
    workflow = """
        nodes:
          lint: {run: echo untidy >&2; exit 1, on_error: continue}
          each: {for_each: [a], nodes: {try: {run: exit 7, on_error: continue}}}
          last: {run: switch go}
    """
    project.run(workflow).exits(1)
    project.flip("go")
    assert re.search(r"handled +lint.*untidy\n +handled +try\[0", project.resume().exits(0).err)
    assert re.search(r"Failed but handled lint CommandError.*untidy try\[0.*code 7", outcome(project))
    assert_links_lead_somewhere(page(project))


@pytest.mark.slow
def test_each_of_twelve_questions_has_its_command(project):
    printed = project.run("nodes: {each: {for_each: range(12) | list, ask: 'Deploy {{ item }}?'}}").exits(3).err
    pattern = r"sandrun (answer \w+ approve --node \S+)"
    commands = re.findall(pattern, text := outcome(project))
    assert len(commands) == 12 and commands == re.findall(pattern, printed) == re.findall(pattern, shown(project))
    assert "-m TEXT" in text and "-m TEXT" in printed
    for command in commands:
        project.sandrun(*shlex.split(command)).exits(0)
    project.resume().exits(0)


@pytest.mark.slow
def test_a_backlog_leads_with_what_needs_a_person_and_tells_checks_landings_and_changed_tests(repo):
    repo.write("tests/test_a.py", "def test_a():\n    assert 1\n    assert 2\n")
    repo.commit()
    script = f"""
        name = prompt.split()[0]
        open(name, "a").write("x\\n")
        if name == "slow" and "failed" in prompt:
            open("mended", "w").close()
            os.system("cd {repo.dir}; echo x > other; git add other; git commit -qm other")
        if name == "cheat":
            open("tests/test_a.py", "w").write("def test_a():\\n    assert 1\\n")
        answer("No account. <promise>BLOCKED</promise>" if name == "stuck" else "Done.")
    """
    fake_claude_with_tools(repo, script)
    workflow = """
        nodes:
          task:
            for_each: [slow, cheat, stuck]
            once_per: item
            max_parallel: 1
            agent: claude
            prompt: "{{ item }}"
            check: test ! -e slow || test -e mended || { echo not-mended; false; }
            repeat: {max: 2}
            worktree: {merge: true}
    """
    repo.run(workflow).exits(1)
    markup = page(repo)
    items, nodes = words(markup).partition("Items: ")[2].split("Timeline")
    assert re.match(r"1 for a person, 2 landed \(1 with changed tests\) Landed: task\[cheat\], task\[slow\]", items)
    assert re.search(r"task\[stuck\].* parked BlockedError.*No account.*task\[cheat", items)
    assert re.search(r"task\[cheat\].* landed Changed tests: tests/test_a.py.*task\[slow\].* landed", items)
    assert "not-mended" not in items and len(re.findall(r'class="name"><a href="#w', markup)) == 3
    assert re.search(
        "1 commit landed on main.*round 1 .*not-mended.*round 2 .*check passed, also on later files", nodes
    )
    assert re.search("The first time succeeded.*Again, as the files have changed succeeded", nodes)
    assert_links_lead_somewhere(markup)
