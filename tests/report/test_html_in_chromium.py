"""The report in a real browser."""

import json
from pathlib import Path

import pytest

from tests.support.browser import chromium
from tests.support.project import wait_for
from tests.support.tool_calls import fake_claude_with_tools

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("chromium")) as browser:
        yield browser


def open_report(browser, project, **options):
    file = Path(project.sandrun("report", "last", **options).exits(0).out.strip())
    browser.look(1200, "light")
    browser.open(file)
    return file


def row(title):
    return f"//summary[b[starts-with(., '{title}')]]"


def assert_fits_everywhere_and_asked_for_nothing(browser, file):
    backgrounds = set()
    for width in (1200, 360):
        for scheme in ("light", "dark"):
            browser.look(width, scheme)
            assert browser.evaluate("document.documentElement.scrollWidth") <= width
            backgrounds.add(browser.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
    assert browser.take_requests() == [file.as_uri()] and browser.take_complaints() == []


def test_a_success_in_which_markup_stays_text_and_no_secret_shows(browser, repo, server):
    markup = f"""</pre></details>"'><img src="{server.url}/image"><script>document.title = "taken"</script>"""
    script = """
        markup = prompt.strip()
        use(markup, markup, "in the result: " + markup + os.environ["API_TOKEN"])
        open("<img src=name>", "w").write("in the file: " + markup + os.environ["API_TOKEN"] + "\\n")
        answer("in the answer: " + markup + " known-0nly-n0w " + "long" * 200)
    """
    fake_claude_with_tools(repo, script)
    edit = {"agent": "claude", "for_each": ["<img src=item>"], "prompt": "{{ inputs.task }}"}
    workflow = {"inputs": {"task": {}}, "nodes": {"edit": edit, "end": {"run": "true"}}}
    repo.run(workflow, "-i", f"task={markup}", env={"API_TOKEN": "kn0wn-t0-the-run"}).exits(0)
    file = open_report(browser, repo, env={"OTHER_TOKEN": "known-0nly-n0w"})

    assert "The run succeeded" in browser.visible_text and "Transcript" not in browser.visible_text
    browser.click(row("edit[0"))
    assert f"in the answer: {markup}" in browser.visible_text and "in the result" not in browser.visible_text
    browser.click("//details[starts-with(@class, 'tool')]/summary")
    assert all(f"in the {place}: {markup}***[secret:API_TOKEN]" in browser.visible_text for place in ("result", "file"))
    browser.click(row("edit[0"))
    assert "Transcript" not in browser.visible_text

    browser.evaluate("document.querySelectorAll('details').forEach((each) => each.open = true)")
    assert all(secret not in browser.visible_text + file.read_text() for secret in ("kn0wn-t0", "0nly-n0w"))
    assert browser.evaluate("[document.images.length, document.scripts.length]") == [0, 1]
    assert "taken" not in browser.evaluate("document.title")
    assert_fits_everywhere_and_asked_for_nothing(browser, file)

    # Were markup ever to get through, the page's policy would stop it.
    browser.evaluate(f"document.body.append(document.createRange().createContextualFragment({markup!r}))")
    wait_for(lambda: browser.evaluate("document.images[0].complete"))
    assert "Content Security Policy" in browser.take_complaints()[0]
    assert "taken" not in browser.evaluate("document.title") and server.requests == []


def test_a_failure_over_three_attempts(browser, project):
    project.run("nodes: {build: {run: echo built}, test: {run: 'mark x; echo try $(wc -l < $SIDE/marks); false'}}")
    project.resume().exits(1)
    project.resume().exits(1)
    file = open_report(browser, project)
    outcome = browser.evaluate("document.querySelector('main').firstElementChild.innerText")
    assert outcome.startswith("Failed at test") and "try 3" in outcome
    assert "stdout\ntry 3" in browser.visible_text and "stdout\ntry 1" not in browser.visible_text
    browser.click("(//details[@class='attempt'])[1]//*[@class='failed']")
    assert "stdout\ntry 1" in browser.visible_text and "stdout\ntry 2" not in browser.visible_text
    browser.click("//button[.='Open all']")
    assert "stdout\nbuilt" in browser.visible_text
    browser.click("//button[.='Fold all']")
    assert "stdout" not in browser.visible_text
    assert_fits_everywhere_and_asked_for_nothing(browser, file)


def test_a_thousand_items_can_be_filtered(browser, project):
    check = {"for_each": list(range(1000)), "on_error": "continue", "run": 'echo "saw-$N."; test $N != 777'}
    project.run({"nodes": {"check": {**check, "env": {"N": "{{ item }}"}}}}).exits(0)
    file = open_report(browser, project)

    def visible_items():
        rows = "[...document.querySelectorAll('.node .node > summary > b')]"
        return browser.evaluate(f"{rows}.filter((b) => b.checkVisibility()).map((b) => b.textContent.match(/\\d+/)[0])")

    assert visible_items() == []
    browser.click(row("check"))
    assert len(visible_items()) == 1000
    browser.click("//button[.='Only failed']")
    assert visible_items() == ["777"]
    browser.click("//button[.='Only failed']")
    browser.type("//input", "saw-42.")
    assert visible_items() == ["42"]
    browser.click("//div[contains(@class, 'outcome')]//a")
    assert "stdout\nsaw-777." in browser.visible_text
    assert_fits_everywhere_and_asked_for_nothing(browser, file)


LONG_NAMES = [
    f"{name}: the page that does not load when the session has run out" for name in ("login", "search", "cart")
]


def run_items(project):
    """Each has a failed tool call, and the test of all but the last fails."""
    script = """
        use("Bash", "make", "no rule", is_error=True)
        open(prompt[4:8] + ".txt", "w").write("line of " + prompt)
        answer("Answer to " + prompt)
    """
    fake_claude_with_tools(project, script)
    test = {"run": 'test "$INDEX" = 2', "env": {"INDEX": "{{ index }}"}}
    nodes = {"edit": {"agent": "claude", "prompt": "Fix {{ item }}"}, "test": test}
    project.run(
        {"keep_going": True, "nodes": {"task": {"for_each": LONG_NAMES, "worktree": {}, "nodes": nodes}}}
    ).exits(1)


def test_a_filter_shows_an_item_with_its_nodes(browser, repo):
    run_items(repo)
    open_report(browser, repo)
    browser.click("//button[.='Open all']")

    def visible_work():
        text = browser.evaluate("document.querySelector('.tree').innerText")
        starts = ("Prompt\nFix", "Answer to Fix", "+line of Fix")
        return [[name for name in ("login", "search", "cart") if f"{start} {name}" in text] for start in starts]

    browser.click("//button[.='Only failed']")
    assert visible_work() == [["login", "search"]] * 3
    browser.click("//button[.='Only failed']")
    browser.type("//input", "task[2")
    assert visible_work() == [["cart"]] * 3


def test_back_returns_to_where_a_link_was_followed(browser, repo):
    run_items(repo)
    open_report(browser, repo)
    browser.look(1200, "light", height=1000)
    browser.click("//div[h4='Also failed']//a")
    wait_for(lambda: browser.evaluate("scrollY") > 500)
    assert browser.evaluate("document.querySelector(':target > .stack').checkVisibility()")
    browser.evaluate("history.back()")
    wait_for(lambda: browser.evaluate("scrollY") == 0)


def test_on_a_phone_long_names_cut_off_no_failure_and_no_wait(browser, repo):
    run_items(repo)
    repo.resume().exits(1)
    events = repo.events()
    for event in events[: max(at for at, each in enumerate(events) if each["type"] == "attempt_started")]:
        event["time"] -= 4 * 3600
    (repo.run_folders[0] / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    file = open_report(browser, repo)
    browser.look(360, "light")
    whole = """[...document.querySelectorAll('.item > summary > .brief, .attempt > summary > .brief, .wait')]
        .filter((each) => each.scrollWidth <= each.clientWidth && each.getBoundingClientRect().right <= 360)
        .map((each) => each.innerText).join('|')"""
    text = browser.evaluate(whole)
    assert text.count("1 tool call failed") == 3 and text.count("began") == 2 and "Waited 4h" in text
    assert_fits_everywhere_and_asked_for_nothing(browser, file)


def test_a_phones_first_screen_has_the_causes_of_four_parked_items(browser, repo):
    fake_claude_with_tools(repo, "open(prompt.split()[0], 'a').write('x'); answer('Done.')")
    repo.program("pytest", "if ls bad-*; then echo '1 failed, 41 passed in 0.52s'; exit 1; fi")
    fix = {"agent": "claude", "prompt": "{{ item }}", "check": "pytest -q", "repeat": {"max": 2}}
    fix |= {"for_each": ["good", "bad-1", "bad-2", "bad-3", "bad-4"], "once_per": "item", "worktree": {"merge": True}}
    repo.run({"nodes": {"fix": fix}}).exits(1)
    open_report(browser, repo)
    browser.look(360, "light", height=667)
    causes = "[...document.querySelectorAll('.failed > .note')].map((each) => each.getBoundingClientRect().bottom)"
    bottoms = browser.evaluate(causes)
    assert len(bottoms) == 4 and max(bottoms) <= 667
