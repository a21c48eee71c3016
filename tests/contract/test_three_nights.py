"""The real claude works through 20 issues of a small Python project, while its owner goes on working by day."""

import json
import time
from collections import Counter
from pathlib import Path

import pytest

from tests.support import mock_model
from tests.support.project import WORKFLOWS, wait_for
from tests.support.real_clis import RealCli
from tests.support.repository import files_on, status
from tests.support.shell_agent import user

CONFLICTING, HOPELESS, BLOCKED, FIRST_AT_THE_LIMIT = (1, 2), (5, 6), 9, 13
ROUNDS, LIMIT_SECONDS = 3, 5
TESTS = """
    import doctest, importlib, pkgutil, unittest
    import calc

    def load_tests(loader, tests, pattern):
        tests.addTests(doctest.DocTestSuite(calc))
        for module in pkgutil.iter_modules(calc.__path__):
            tests.addTests(doctest.DocTestSuite(importlib.import_module(f"calc.{module.name}")))
        return tests
"""
PACKAGE = "'''>>> double(2)\n4\n'''\ndef double(x): return 2 * x\n"
GH = """
    case "$1 $2" in
      "issue list") cat "$SIDE/issues" ;;
      "issue comment") mark "comment $3" ;;
      "pr create") git ls-remote --exit-code origin "${4#--head=}" > /dev/null && mark "pr ${4#--head=fix/}" ;;
    esac
"""


class Claude(RealCli):
    def _beside_mock(self, turns):
        model = str(Path(mock_model.__file__).with_name("issue_model.py"))
        return [model if word == mock_model.__file__ else word for word in super()._beside_mock(turns)]


def module(number, result):
    return f"'''>>> add(1)\n{number + 1}\n'''\ndef add(x): return {result}"


class Story:
    def __init__(self, repo, example, flags):
        self.repo, self.flags, self.claude = repo, flags, Claude(repo, "claude")
        self.claude.env["CLAUDE_CODE_OAUTH_TOKEN"] = self.claude.env.pop("ANTHROPIC_API_KEY")  # A subscription.
        self.issues = dict.fromkeys(range(1, 21), "Please.")
        self.paid, self.prompts = Counter(), []
        repo.write("flow.yaml", (WORKFLOWS / f"{example}.yaml").read_text())
        repo.write("calc/__init__.py", PACKAGE)
        repo.write("test_calc.py", TESTS)
        repo.program("gh", GH)
        user(repo, "git add -A; git commit -qm Calc; git init -q --bare ../origin; git remote add origin ../origin")

    def rules(self, number, has_limit):
        def rule(turns, *texts, **more):
            return {"issue": number, "if": [f"# Add {number}\\n", *texts], "turns": turns, **more}

        def write(result):
            return [self.claude.write_turn(f"calc/add_{number}.py", module(number, result)), {"text": "Added."}]

        def shell(command):
            return [self.claude.shell_turn(command), {"text": "Edited."}]

        if has_limit and number >= FIRST_AT_THE_LIMIT:
            ended = "sandrun items flow.yaml | grep -cE '^[0-9]+ .* (done|parked) '"
            return [rule([{"resets_in": LIMIT_SECONDS}], **{"await": f"test $({ended}) = {FIRST_AT_THE_LIMIT - 1}"})]
        if number in CONFLICTING:
            both = f'echo "{PACKAGE}ONE_1 = 1\nONE_2 = 1" > calc/__init__.py'
            both_have_begun = f"touch $SIDE/{number}; test -e $SIDE/1 -a -e $SIDE/2"
            first = shell(f"echo 'ONE_{number} = 1' >> calc/__init__.py")
            return [rule(shell(both), "conflict marker"), rule(first, **{"await": both_have_begun})]
        if number in HOPELESS:
            return [rule(shell(f"echo '# Once more.' >> calc/add_{number}.py"), "but it failed"), rule(write("x"))]
        if number == BLOCKED:
            blocked = [{"text": "Which base is meant?\n<promise>BLOCKED</promise>"}]
            return [rule(write(f"x + {number}"), "In base ten."), rule(blocked)]
        return [rule(write(f"x + {number}"))]

    def night(self, has_limit=False):
        listed = [{"number": key, "title": f"Add {key}", "body": body} for key, body in self.issues.items()]
        (self.repo.side / "issues").write_text(json.dumps(listed))
        rules = [rule for number in self.issues for rule in self.rules(number, has_limit)]
        ran = self.claude.sandrun(rules, "run", "flow.yaml", "--json", "-i", "test=python -m unittest", *self.flags)
        calls = [each for each in map(json.loads, self.claude.requests) if each["is_first"]]
        self.paid.update(each["issue"] for each in calls if "resets_in" not in each["turn"])
        self.prompts = [each["said"] for each in calls]
        return ran

    def keys(self, state):
        return sorted(int(each["key"]) for each in self.items() if each["state"] == state)

    def items(self):
        return self.repo.sandrun("items", "flow.yaml", "--json").exits(0).json["items"]


@pytest.mark.slow
@pytest.mark.parametrize(("example", "flags"), [("issues-to-main", []), ("issues-to-prs", ["--resume"])])
def test_three_nights(repo, example, flags):
    story, lands = Story(repo, example, flags), example == "issues-to-main"

    limit = story.night(has_limit=True).exits(1).error
    assert limit["kind"] == "rate_limit"
    assert (story.keys("parked"), story.keys("open")) == ([*HOPELESS, BLOCKED], list(range(FIRST_AT_THE_LIMIT, 21)))

    user(repo, "git switch -qc day-job; echo notes > notes.txt; echo unsaved >> tracked.txt")
    if not lands:
        user(repo, "git branch -f main fix/3; git branch -D fix/3")
    story.issues |= {21: "Please.", 22: "Please."}
    del story.issues[3], story.issues[20]
    repo.edit("Fix this issue,", "Fix this issue with care,")
    (folder,) = next(each["worktrees"] for each in story.items() if each["key"] == "5")
    Path(folder, "calc/add_5.py").write_text(module(5, "x + 5"))
    wait_for(lambda: time.time() > limit["retry_at"])
    story.night().exits(0)
    assert story.keys("parked") == [6, BLOCKED] and all("with care" in each for each in story.prompts)

    story.issues |= {BLOCKED: "In base ten.", 23: "Please."}
    repo.sandrun("clean", "--keep", "0").exits(0)
    story.night().exits(0)

    done = [number for number in range(1, 24) if number not in (6, 20)]
    assert (story.keys("done"), story.keys("parked"), story.keys("open")) == (done, [6], [])
    second_landing = max(CONFLICTING, key=story.paid.get)
    fewest = Counter(done) + Counter({5: ROUNDS - 1, 6: ROUNDS, BLOCKED: 1, second_landing: int(lands)})
    assert story.paid == fewest
    pull_requests = [] if lands else [f"pr {number}" for number in done]
    assert sorted(repo.marks) == sorted(["comment 5", "comment 6", "comment 9", *pull_requests])
    assert (repo.git("branch", "--show-current"), status(repo)) == ("day-job\n", " M tracked.txt\n?? notes.txt\n")
    if lands:
        assert sum("calc/add_" in path for path in files_on(repo, "main")) == len(done) - len(CONFLICTING)
        assert all(f"ONE_{number} = 1" in repo.git("show", "main:calc/__init__.py") for number in CONFLICTING)
        user(repo, "git worktree add -q ../landed main; cd ../landed; python -m unittest")
