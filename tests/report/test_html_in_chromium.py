"""The report in a real browser."""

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

    assert "The run succeeded" in browser.visible_text and "in the answer" not in browser.visible_text
    browser.click(row("edit[0"))
    assert f"in the answer: {markup}" in browser.visible_text and "in the result" not in browser.visible_text
    browser.click("//details[starts-with(@class, 'tool')]/summary")
    assert all(f"in the {place}: {markup}***[secret:API_TOKEN]" in browser.visible_text for place in ("result", "file"))
    browser.click(row("edit[0"))
    assert "in the answer" not in browser.visible_text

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
