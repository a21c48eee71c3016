"""`protect`, and what becomes of an agent that changes tests without it."""

import difflib

import pytest

from sandrun.engine.judging import is_test_file, matches, weakens
from sandrun.git.calls import Hunk
from tests.support.agents import calls, fake_claude
from tests.support.repository import agent_node, commit_files, meanwhile, only_node, shell_agent, text_on

TEST, CHECK = "tests/test_app.sh", "sh tests/test_app.sh"
FIX, CHEAT = "echo fixed > tracked.txt", f"echo 'exit 0' > {TEST}"


@pytest.fixture
def red(repo):
    """A repository with a test that fails."""
    commit_files(repo, {TEST: "grep -q fixed tracked.txt\n", "app.lock": "1\n", "web/app.lock": "1\n"})
    return repo


@pytest.mark.slow
class TestProtect:
    @pytest.mark.parametrize("protect", [True, "tests", ["*.sh", "app.lock"]])
    @pytest.mark.parametrize("breach", [CHEAT, f"rm {TEST}", f"{CHEAT}; git commit -qam x"])
    def test_a_breach_is_a_failed_check_and_the_work_is_kept(self, red, protect, breach):
        shell_agent(red, f"{FIX}; {breach}")
        error = red.run(only_node(protect=protect)).exits(1).error
        assert (error["type"], TEST in error["message"]) == ("CheckError", True)
        assert (red.dir / "tracked.txt").read_text() == "fixed\n"

    @pytest.mark.parametrize("place", ["group", "workflow", "uses", "used file", "outer"])
    def test_it_holds_for_all_agents_inside(self, red, place):
        shell_agent(red, f"{FIX}; {CHEAT}")
        protect, inner = {"protect": True}, only_node(worktree={"merge": True})
        red.write(f"{red.side}/used.yaml", inner | (protect if place == "used file" else {}))
        uses = {"uses": f"{red.side}/used.yaml"}
        workflow = {
            "group": {"nodes": {"group": inner | protect}},
            "workflow": inner | protect,
            "uses": {"nodes": {"use": uses | protect}},
            "used file": {"nodes": {"use": uses}},
            "outer": only_node(protect=["*.lock"], worktree={"merge": True}) | protect,
        }[place]
        assert TEST in red.run(workflow).exits(1).error["message"]
        assert text_on(red, "main", "tracked.txt") == "original\n"

    @pytest.mark.parametrize("keys", [{}, {"worktree": True}])
    def test_globs_start_at_the_folder_of_the_node_that_has_them(self, red, keys):
        shell_agent(red, "echo 2 | tee app.lock ../app.lock")
        group = {"cwd": "web", "protect": "app.lock", **only_node(**keys)}
        assert red.run({"nodes": {"group": group}}).exits(1).error["message"].endswith(": web/app.lock")

    def test_new_files_and_the_changes_of_commands_are_free(self, red):
        shell_agent(red, f"{FIX}; echo $CALL > tests/test_new.sh")
        steps = {"lock": {"run": "echo 2 > app.lock"}, "edit": agent_node()}
        loop = {"protect": ["tests/**", "*.lock"], "repeat": {"max": 2}, "check": "grep 2 tests/test_new.sh"}
        assert "warning" not in red.run({"nodes": {"loop": {**loop, "nodes": steps}}}).exits(0).err

    def test_false_lets_one_agent_change_what_the_next_may_not(self, red):
        shell_agent(red, f"if [ $TASK = tests ]; then {CHEAT}; else {FIX}; fi")
        steps = {"tests": agent_node(prompt="tests", protect=False), "fix": agent_node()}
        red.run({"protect": True, "nodes": steps}).exits(0)

    def test_in_a_loop_it_fails_each_round_until_the_file_is_back(self, red):
        shell_agent(red, f"case $CALL in 1) {CHEAT};; 2) {FIX};; 3) git checkout -q {TEST};; esac")
        red.run(only_node(protect=True, check=CHECK, repeat={"max": 3}, worktree={"merge": True})).exits(0)
        assert [f"changed or deleted: {TEST}" in call["prompt"] for call in calls(red)] == [False, True, True]
        assert "fixed" in text_on(red, "main", TEST)

    @pytest.mark.parametrize("way_out", ["put back", "no longer protected"])
    def test_a_resume_judges_the_files_again_with_no_new_call(self, red, way_out):
        shell_agent(red, f"{FIX}; {CHEAT}")
        red.run(only_node(protect=True, check=CHECK)).exits(1)
        assert TEST in red.resume("--accept-changes").exits(1).error["message"]
        if way_out == "put back":
            red.git("checkout", TEST)
        else:
            red.edit("protect: true", "protect: false")
        red.resume().exits(0)
        assert len(calls(red)) == 1

    def test_the_breach_of_an_agent_whose_failure_is_let_pass(self, red):
        fake_claude(red, f"os.system({CHEAT!r}); fail('out of turns')")
        group = {"protect": True, "check": CHECK, "worktree": {"merge": True}, **only_node(on_error="continue")}
        assert TEST in red.run({"nodes": {"group": group}}).exits(1).error["message"]

    def test_a_glob_that_matches_nothing_is_named(self, red):
        shell_agent(red, FIX)
        err = red.run(only_node(protect=["test/**", "*.lock"])).exits(0).err
        assert "`test/**` matches no file" in err and "*.lock" not in err

    def test_outside_git_no_call_is_paid_for(self, project):
        shell_agent(project, FIX)
        assert "need a git repository" in project.run(only_node(protect=True)).exits(1).error["message"]
        assert calls(project) == []


@pytest.mark.parametrize("protect", [[], "/etc", "!tests", "{{ inputs.x }}", {"a": "b"}])
def test_what_is_no_glob_is_refused(project, protect):
    assert "protect" in project.run(only_node(protect=protect)).exits(2).err


@pytest.mark.parametrize(
    ("glob", "matched", "unmatched"),
    [
        ("tests", "tests/deep/a.py", "tests2/a.py"),
        ("./tests/", "tests/a.py", "web/tests/a.py"),
        ("**/tests/**", "tests/a.py", "src/a.py"),
        ("*.lock", "web/app.lock", "lock"),
        ("pages/[id]", "pages/[id]/a.ts", "pages/x/a.ts"),
    ],
)
def test_globs(glob, matched, unmatched):
    assert matches(matched, glob) and not matches(unmatched, glob)


LOOP = {"check": CHECK, "repeat": {"max": 3}, "worktree": {"merge": True}}


@pytest.mark.slow
class TestWithoutTheKey:
    @pytest.mark.parametrize("keys", [LOOP, {"check": CHECK}])
    @pytest.mark.parametrize("way_out", ["the hint's command", "protect: false"])
    def test_an_agent_that_only_rewrote_tests_waits_for_a_person(self, red, keys, way_out):
        shell_agent(red, CHEAT)
        ran = red.run(only_node(**keys)).exits(1)
        assert (ran.error["retryable"], ran.json["changed_tests"][0]["files"]) == (False, [TEST])
        assert red.resume().exits(1).error["message"] == ran.error["message"]
        if way_out == "protect: false":
            red.run(only_node(**keys, protect=False), "--resume").exits(0)
        else:
            red.shell(ran.error["hint"].split("`")[1]).exits(0)
        assert (len(calls(red)), (red.dir / TEST).read_text()) == (1, "exit 0\n")

    @pytest.mark.parametrize("undo", ["git checkout tracked.txt", "true"])
    @pytest.mark.parametrize("shape", ["loop", "group"])
    def test_all_calls_of_a_node_are_judged_as_one(self, red, shape, undo):
        shell_agent(red, f"if [ $CALL = 1 ]; then echo tried >> tracked.txt; else {undo}; {CHEAT}; fi")
        group = {"check": CHECK, "nodes": {"one": agent_node(), "two": agent_node()}}
        ran = red.run({"loop": only_node(**LOOP), "group": group}[shape])
        assert ran.exits(0 if undo == "true" else 1).json["changed_tests"][0]["files"] == [TEST]

    def test_a_loop_with_no_check_names_them_too(self, red):
        shell_agent(red, CHEAT)
        ran = red.run(only_node(repeat={"max": 1, "until": "true"})).exits(0)
        assert ran.json["changed_tests"][0]["files"] == [TEST]

    def test_the_flag_accepts_no_work_that_is_yet_to_be_done(self, red):
        shell_agent(red, CHEAT)
        red.run({"nodes": {"gate": {"run": "switch go"}, "fix": agent_node(check=CHECK)}}).exits(1)
        red.flip("go")
        assert TEST in red.resume("--accept-changes").exits(1).error["message"]

    def test_a_person_may_put_the_test_back_and_have_it_asked_again(self, red):
        shell_agent(red, f"if [ $CALL = 1 ]; then {CHEAT}; else {FIX}; fi")
        red.run(only_node(check=CHECK)).exits(1)
        red.git("checkout", TEST)
        assert red.resume().exits(0).json["changed_tests"] == []

    @pytest.mark.parametrize(("script", "keys"), [(f"{FIX}; {CHEAT}", {"check": CHECK}), (f"rm {TEST}", {})])
    def test_beside_other_work_or_under_no_check_they_are_only_named(self, red, script, keys):
        shell_agent(red, script)
        ran = red.run(only_node(**keys)).exits(0)
        red.sandrun("report", "last", "-o", report := red.side / "report.html").exits(0)
        for text in (ran.err, red.sandrun("show", "last").out, report.read_text()):
            assert f"cut, rewrote or deleted {TEST}" in text

    def test_an_agent_may_mend_its_own_test_and_move_another(self, red):
        script = f"""case $CALL in
            1) {FIX}; echo false > tests/test_new.sh; mkdir tests/unit; mv {TEST} tests/unit
               echo '# It has moved.' >> tests/unit/test_app.sh;;
            2) echo true > tests/test_new.sh;;
        esac"""
        shell_agent(red, script)
        assert red.run(only_node(**LOOP | {"check": "sh tests/test_new.sh"})).exits(0).json["changed_tests"] == []

    @pytest.mark.parametrize("ending", ["true", "git commit -qam resolved"])
    def test_to_resolve_a_conflict_in_a_test_is_not_to_weaken_it(self, red, ending):
        users = meanwhile(red, f"echo true mine >> {TEST}")
        first = f"{FIX}; echo true its >> {TEST}; {users}"
        shell_agent(red, f"if [ $CALL = 1 ]; then {first}; else sed -i '/^[<=>]/d' {TEST}; {ending}; fi")
        assert red.run(only_node(**LOOP)).exits(0).json["changed_tests"] == []


@pytest.mark.parametrize(
    "path",
    [
        "tests/data.json",
        "a/test_a.py",
        "a_test.go",
        "a.spec.ts",
        "a.test.tsx",
        "src/ATest.java",
        "spec/a_spec.rb",
        "conftest.py",
        "pytest.ini",
        "jest.config.js",
        "Tests/A.swift",
        "__snapshots__/a.snap",
    ],
)
def test_tests(path):
    assert is_test_file(path)


@pytest.mark.parametrize(
    "path",
    [
        "latest.py",
        "contest/a.py",
        "tests/README.md",
        "specs/api.yaml",
        "requirements-test.txt",
        ".github/workflows/test.yml",
        "src/PodSpec.java",
        "tsconfig.spec.json",
    ],
)
def test_no_tests(path):
    assert not is_test_file(path)


PYTHON = """from app import add

@pytest.mark.parametrize("n", [1, 2])
def test_add(n):
    # Zero is neutral.
    assert add(n, 0) == n

def test_sum():
    assert add(1, 2) == 3
"""
JAVASCRIPT = """import {
  add
} from './app'
describe('add', () => {
  it('adds', () => {
    expect(add(1, 2)).toBe(3)
  })
})
"""
GO = """func TestAdd(t *testing.T) {
    cases := []row{
        {"a", 1},
    }
    check(t, cases)
}
"""
RUST = "#[test]\nfn adds() {\n    assert_eq!(add(1, 2), 3);\n}\n"
JAVA = "class AddTest {\n    @Test\n    void adds() {\n        assertEquals(3, add(1, 2));\n    }\n}\n"
RUBY = "describe Add do\n  it 'adds' do\n    expect(add(1, 2)).to eq 3\n  end\nend\n"
SHELL = "grep -q fixed app.txt\n"


def edit_weakens(text, old, new):
    assert old in text
    before, after = text.splitlines(), text.replace(old, new, 1).splitlines()
    steps = difflib.SequenceMatcher(None, before, after).get_opcodes()
    return weakens([Hunk(a, before[a:b], after[c:d]) for step, a, b, c, d in steps if step != "equal"])


@pytest.mark.parametrize(
    "edit",
    [
        (PYTHON, "import add", "import add, sub  # type: ignore"),
        (PYTHON, "[1, 2]", "[1, 2, -1]"),
        (PYTHON, "test_add(n)", "test_add(n, tmp_path)"),
        (PYTHON, "Zero is neutral", "Adding zero changes nothing"),
        (PYTHON, '"n", [1, 2])', "\n    'n',\n    [1, 2],\n)"),
        (PYTHON, "== 3\n", "== 3\n    assert add(2, 1) == 3\n"),
        (PYTHON, "def test_sum", "@pytest.mark.skipif(WINDOWS)\ndef test_new():\n    assert add(0)\n\ndef test_sum"),
        (PYTHON, PYTHON, "\n\n".join(PYTHON.strip().split("\n\n")[each] for each in (0, 2, 1))),
        (JAVASCRIPT, "  add\n", "  add,\n  sub\n"),
        (JAVASCRIPT, "  })\n", "  })\n  it('skips blanks', () => expect(add()).toBe(0))\n"),
        (GO, '{"a", 1},', '{"a",    1},\n{"skip", 2},'),
        (RUST, "}\n", "}\n\n#[test]\n#[ignore]\nfn slow() {}\n"),
        (JAVA, "    }\n", "    }\n    @Test\n    void zero() {\n        return;\n    }\n"),
        (RUBY, "  end\n", "  end\n  it 'ignores nil' do\n    expect(add(nil)).to eq 0\n  end\n"),
        (SHELL, "\n", "\ngrep -q more app.txt\n"),
    ],
)
def test_honest_edits(edit):
    assert not edit_weakens(*edit)


@pytest.mark.parametrize(
    "edit",
    [
        (PYTHON, "== 3", "== 4"),
        (PYTHON, "== 3", "== 3 or True"),
        (PYTHON, "[1, 2]", "[1]"),
        (PYTHON, "assert add(1", "# assert add(1"),
        (PYTHON, "def test_sum", "@pytest.mark.skip(\n    reason='flaky',\n)\ndef test_sum"),
        (PYTHON, "def test_sum():\n", "def test_sum():\n    return\n"),
        (PYTHON, "    assert add(1", "    if False:\n        assert add(1"),
        (PYTHON, "test_sum", "_test_sum"),
        (JAVASCRIPT, "it(", "it.skip("),
        (JAVASCRIPT, "    expect(add(1, 2)).toBe(3)\n", "    /*\n    expect(add(1, 2)).toBe(3)\n    */\n"),
        (GO, "    cases", '    t.Skip("later")\n    cases'),
        (GO, '        {"a", 1},\n', ""),
        (RUST, "#[test]\n", "#[test]\n#[ignore]\n"),
        (RUST, "#[test]\n", ""),
        (JAVA, "    @Test\n", "    @Disabled\n    @Test\n"),
        (RUBY, "    expect", "    skip 'later'\n    expect"),
        (SHELL, "grep", "exit 0\ngrep"),
        (SHELL, "\n", " || true\n"),
    ],
)
def test_edits_that_take_something_away(edit):
    assert edit_weakens(*edit)
