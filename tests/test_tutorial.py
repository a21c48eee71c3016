"""The tutorial and the README's example, followed from their own blocks."""

import re

import pytest

from tests.support.agents import calls, fake_claude
from tests.support.project import ROOT
from tests.test_docs import blocks

STEP = re.compile(r"(?ms)as `(?P<name>[\w.]+)`:\n\n```\w+\n(?P<text>.*?)^```$|^```console\n(?P<session>.*?)^```$")
CLAUDE = """
    limit = os.environ["SIDE"] + "/limit"
    if call_number == 2:
        open(limit, "w").write(str(int(time.time()) + 3))
    if call_number == 1:
        answer("discounted() in prices.py subtracts the percentage as if it were an amount.")
    elif time.time() < (reset := int(open(limit).read())) or call_number == 2:
        emit(type="rate_limit_event", rate_limit_info={"status": "rejected", "resetsAt": reset})
        fail("You've hit your 5-hour limit", 429)
    else:
        open("prices.py", "w").write("def discounted(price, percent):\\n    return price * (100 - percent) / 100\\n")
        answer("discounted() now takes off a percentage.")
"""
VARYING = (
    r"\S*/\S+",  # Paths.
    r"\b[0-9a-f]{10}\b",
    r"\b(\d+m ?)?\d[\d.]*m?s\b",
    r"\d+-\d+-\d+ [\d:]+",
    r"\w+day",
    # On a busy machine the limit may have lifted before these are printed.
    r"(?<=rate_limit), until .*|(?<=before attempt 2).*",
)


def steady_lines(text):
    """Without what differs from one run to the next."""
    return [" ".join(re.sub("|".join(VARYING), "", line).split()) for line in text.splitlines()]


def follow(project, page):
    """Save the page's files, type its commands and check what they print. Returns each command's exit code."""
    fake_claude(project, CLAUDE)
    codes = {}
    for step in STEP.finditer((ROOT / page).read_text()):
        if step["name"]:
            project.write(step["name"], step["text"])
        for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", step["session"] or ""):
            ran = project.shell(f"exec 2>&1; {command}")
            assert steady_lines(ran.out) == steady_lines(shown), f"{command}\n{ran.out}"
            codes[command] = ran.code
            if moved := re.search(r"&& cd (\w+)$", command):
                project.dir /= moved[1]
    return codes


@pytest.mark.slow
def test_the_tutorial_fixes_its_bug_on_a_branch_through_a_usage_limit(project):
    assert set(follow(project, "docs/tutorial.md").values()) == {0}
    _, limited, last = (call["prompt"] for call in calls(project))
    assert "subtracts the percentage" in limited and "subtracts the percentage" in last
    assert project.git("log", "-1", "--format=%s") == "Fix: Discounts are wrong\n"
    assert "price - percent" in project.git("show", "HEAD~:prices.py")


@pytest.mark.slow
def test_the_readmes_workflow_prints_its_error_and_its_retry_loop_pays_only_for_what_failed(repo):
    repo.program("pytest", "test -e prices.py && mark passed")
    assert list(follow(repo, "README.md").values()) == [1]
    (loop,) = [block for block in blocks((ROOT / "README.md").read_text(), "sh") if block.startswith("sandrun retry")]
    assert "takes off a percentage" in repo.shell(loop).exits(0).out
    assert repo.marks == ["passed"]
    assert [call["prompt"].split()[0] for call in calls(repo)] == ["Find", "Fix", "Fix"]
