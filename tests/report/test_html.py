"""`sandrun report`: what the page holds, and where the file goes."""

import html
import re
import stat
import zlib
from pathlib import Path

import pytest

from sandrun.masking import Masker
from sandrun.masking.free_text import without_credentials
from sandrun.report.html.markup import Texts
from tests.records.test_released_formats import install
from tests.support.agents import text_agent
from tests.support.project import wait_for
from tests.support.tool_calls import fake_claude_with_tools

TOKEN = "ghp_" + "a1B2c3D4e5F6g7H8i9J0k1L2m3N4"


def page(project, **options):
    return Path(project.sandrun("report", "last", **options).exits(0).out.strip()).read_text()


def words(markup):
    body = re.sub(r"(?s)<(style|script|head)>.*?</\1>", "", markup)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def assert_links_lead_somewhere(markup):
    anchors = re.findall(r' id="(w\d+)"', markup)
    assert len(anchors) == len(set(anchors)) and set(re.findall(r'href="#(\w+)"', markup)) <= set(anchors)


def test_it_has_the_cause_first_and_then_the_work_of_every_attempt(repo):
    script = """
        use("Bash", "pytest -q", "pytest: command not found", is_error=True)
        open("tracked.txt", "w").write("mended\\n")
        answer("All tests pass.")
    """
    fake_claude_with_tools(repo, script)
    repo.write("used.yaml", "nodes: {inner: {for_each: [a, b], run: 'echo from-the-used-file'}}")
    workflow = """
        nodes:
          each:
            for_each: [login]
            worktree: {}
            nodes: {edit: {agent: claude, prompt: Mend it., repeat: {max: 2, until: 'true'}}}
          part: {uses: ./used.yaml}
          gone: {run: echo first-try; switch later}
          check: {run: echo the-real-cause; echo a-warning >&2; exit 3}
          never: {run: "true"}
    """
    repo.run(workflow).exits(1)
    repo.edit("  gone: {run: echo first-try; switch later}\n", "")
    repo.resume().exits(1)
    markup = page(repo)
    outcome, timeline, costs, nodes, earlier = re.split("Timeline|Cost by node|Nodes|Only in earlier", words(markup))
    assert all(text in outcome for text in ("Failed at check", "a-warning", "the-real-cause", "sandrun resume"))
    assert "Attempt 1 failed at gone" in timeline and "Attempt 2 failed at check" in timeline
    assert "edit 1 100 0 $0.2500" in costs
    assert re.search(r"Mend it\..*pytest -q.*command not found.*All tests pass\..*-original \+mended", nodes)
    assert "1 tool call failed · reused from attempt 1" in nodes and "never not run" in nodes
    assert nodes.count("stdout from-the-used-file") == 2 and "stdout first-try" in earlier
    assert_links_lead_somewhere(markup)


def test_a_waiting_run_has_its_question_first_and_a_report_in_the_tree_does_not_void_the_answer(repo):
    repo.run("nodes: {edit: {run: echo new > tracked.txt}, gate: {ask: 'Ship <b>it</b>?'}}").exits(3)
    assert re.search("gate waits for an answer Ship <b>it</b>.*sandrun answer.*Timeline", words(page(repo)))
    repo.sandrun("report", "last", "-o", "report.html").exits(0)
    repo.shell("sandrun report last -o - > piped.html").exits(0)
    assert "Ship" in (repo.dir / "piped.html").read_text()
    repo.sandrun("answer", "last", "approve", "-m", "Fine by me").exits(0)
    repo.resume().exits(0)
    assert "answer approve message Fine by me" in words(page(repo))


def test_a_report_is_no_change_from_outside_as_another_new_file_is(repo):
    repo.run("nodes: {check: {run: mark check}, last: {run: switch go}}").exits(1)
    default = Path(repo.sandrun("report", "last").exits(0).out.strip())
    assert default.parent == repo.run_folders[0] and repo.git("status", "--porcelain") == ""
    repo.sandrun("report", "last", "-o", "report.html").exits(0)
    repo.resume().exits(1)
    assert repo.take_marks() == ["check"]
    repo.write("other.html", "mine")
    assert "since the last attempt: other.html\n" in repo.resume().exits(2).err


def test_it_is_private_and_replaces_only_a_report(project):
    project.run("nodes: {a: {value: 1}}").exits(0)
    file, mine = project.write("report.html", ""), project.write("index.html", "<!doctype html>\nmine")
    for _ in range(2):
        assert project.sandrun("report", "last", "-o", "report.html").exits(0).out == "report.html\n"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600 and "The run succeeded" in file.read_text()
    (project.dir / "link").symlink_to(mine)
    refusals = {"index.html": "no report", "link": "no report", ".": "not a plain file", "no/a": "cannot be written"}
    for name, reason in refusals.items():
        assert reason in project.sandrun("report", "last", "-o", name).exits(2).err
    assert mine.read_text().endswith("mine") and len(list(project.dir.iterdir())) == 4


def test_a_live_run_and_then_a_crashed_one(project):
    runner = project.start_run("nodes: {slow: {run: echo so-$((1+1))-far; await never}}")
    wait_for(lambda: "so-2-far" in project.everything_recorded())
    assert re.search("Still running Running now slow.*so-2-far", words(page(project)))
    runner.kill()
    runner.wait()
    wait_for(lambda: project.sandrun("show", "last", "--json").json["status"] == "crashed")
    assert re.search("The runner died.*Cut off slow.*so-2-far", words(page(project)))


@pytest.mark.parametrize("fixture", ["format-1", "format-1-worktrees"])
def test_released_records(project, fixture):
    install(project, fixture, "/project", project.root)
    markup, shown = page(project), project.sandrun("show", "last", "--json").json
    assert f"Failed at {shown['error']['node']}" in words(markup)
    assert all(f"<b>{node}</b>" in markup for node in shown["nodes"])
    assert ("made.txt" if fixture == "format-1" else "draft.txt") in words(markup).partition("Changes")[2]
    assert_links_lead_somewhere(markup)


def test_it_masks_what_the_run_knew_what_is_known_now_and_what_a_diff_gives_away(repo):
    script = f"""
        open("settings.env", "w").write("DB_PASSWORD=q8Zr2mX7vK4p\\nold=" + os.environ["THEN"] + "\\n")
        use("Bash", "cat notes", "listed-later and \\x1b[1mguessed\\x1b[0m-0nly-n0w and {TOKEN}")
        answer("I chose q8Zr2mX7vK4p.")
    """
    fake_claude_with_tools(repo, script)
    workflow = "{secrets: [THEN, LATER], nodes: {edit: {agent: claude, prompt: Go}}}"
    repo.run(workflow, env={"THEN": "known-then", "LATER": "not-yet"}).exits(0)
    text = words(page(repo, env={"LATER": "listed-later", "NEW_TOKEN": "guessed-0nly-n0w"}))
    assert not re.search("q8Zr2|known-then|listed-later|0nly|ghp_", text)
    assert all(f"***[secret:{label}]" in text for label in ("THEN", "LATER", "NEW_TOKEN", "guessed"))


def test_no_diff_holds_a_known_secret_or_the_other_values_of_an_env_file(repo):
    repo.write(".env", "OTHER=unknown-to-the-run\n")
    script = """
        for name in (".env", "tracked.txt", "new.txt"):
            open(name, "a").write("KEY=" + os.environ["API_TOKEN"] + "\\n")
        os.system("cp .env .env.bak")
        answer("Done.")
    """
    fake_claude_with_tools(repo, script)
    workflow = "nodes: {edit: {agent: claude, prompt: Go}, ship: {ask: OK?}}"
    repo.run(workflow, env={"API_TOKEN": "kn0wn-t0-the-run"}).exits(3)
    text = words(page(repo))
    assert text.count("+KEY=***[secret:API_TOKEN]") == 6 and ".env.bak added · Not shown: it holds a secret" in text
    stored = [zlib.decompress(file.read_bytes()) for file in repo.run_folders[0].glob("snapshots/??/*")]
    assert stored and not re.search("kn0wn-t0|unknown-to", f"{text} {stored} {repo.everything_recorded()}")


def test_no_diff_holds_a_secret_of_several_lines_that_a_node_has_committed(repo):
    commit = 'echo "$PHRASE" > new.txt; echo "$API_TOKEN" > tracked.txt; git add .; git commit -qm x'
    workflow = {"secrets": ["PHRASE"], "nodes": {"edit": {"run": commit}, "ship": {"ask": "OK?"}}}
    repo.run(workflow, env={"PHRASE": "apple\nberry\ncherry", "API_TOKEN": "kn0wn-t0-the-run"}).exits(3)
    text = words(page(repo))
    assert "new.txt" in text and "+***[secret:API_TOKEN]" in text and "berry" not in text + repo.everything_recorded()


def test_no_cut_leaves_a_part_of_a_secret(tmp_path):
    masker, file = Masker(), tmp_path / "stdout.log"
    masker.add("A", "QQQQ-ZZZZ-QQQQ-ZZZZ-" * 5)
    texts = Texts(masker)
    for shift in range(0, 100, 9):
        for count in (20, 2000):
            file.write_text(text := "é" * shift + "QQQQ-ZZZZ-QQQQ-ZZZZ-" * 5 * count + "é" * shift)
            for shown in (texts.excerpt(text, 200, Path("all")), texts.file(file, 200).replace(str(file), "all")):
                assert "left out" in shown and not re.search("Q|Z", shown)
            assert not re.search("Q|Z", texts.line(text))


@pytest.mark.parametrize(
    "text",
    [
        "+API_KEY=SECRET",
        '-  "clientSecret": "SECRET",',
        "curl -H 'X-Api-Key: SECRET' --password=SECRET",
        "Authorization: Bearer SECRET",
        "url = postgres://app:SECRET@db/app",
        "-ghp_SECRETSECRET",
        "OPTIONS=user=me,password=SECRET",
        "db:password=SECRET",
        "debug: password='SECRET'",
        "+-----BEGIN RSA PRIVATE KEY-----\n+SECRET\n+SECRET==\n+-----END RSA PRIVATE KEY-----",
        '"key": "-----BEGIN PRIVATE KEY-----\\nSECRET\\n-----END PRIVATE KEY-----"',
    ],
)
def test_credentials_in_free_text_are_guessed(text):
    assert "q8Zr2" not in without_credentials(text.replace("SECRET", "q8Zr2mX7vK4p"))


def test_code_and_masks_are_not_taken_for_credentials():
    text = """
        token = self.getApiKey()
        password = userPwHash; secret = sha256_of(v1_key2_b3); max_tokens = 100000000
        commit: 8329540d55aa0c8329540d55aa0c8329540d55aa https://example.invalid/a?page=2
        TOKEN=***[secret:A1_B2_C3/base64-0] https://me:***[secret:URL.password]@host/
    """
    assert without_credentials(text) == text


@pytest.mark.slow
def test_huge_outputs_keep_their_ends_and_say_where_the_whole_is(repo):
    script = """
        say("The beginning.")
        for number in range(1500):
            use("Bash", f"make {number}", "a line\\n" * 300)
        use("Bash", "make", "x" * 500_000, is_error=True)
        open("big.txt", "w").write("a line\\n" * 30_000)
        open("small.txt", "w").write("short\\n")
        answer("The end.")
    """
    fake_claude_with_tools(repo, script)
    repo.run("nodes: {count: {run: seq 1000000}, edit: {agent: claude, prompt: Go}}").exits(0)
    text = words(markup := page(repo))
    assert len(markup) < 600_000
    assert all(each in text for each in ("1 2 3", "999999 1000000", "The beginning.", "The end.", "1,501 (1 failed)"))
    wholes = {Path(name) for name in re.findall(r"left out here\. All of it is in (\S+)", text)}
    assert {file.name for file in wholes} == {"stdout.log", "changes.diff"} and all(map(Path.is_file, wholes))
    assert len(wholes) == 3 and "+short" in text


def test_the_plain_text_of_a_declared_provider_however_long(project):
    workflow = text_agent(project, "print('First.', 'x ' * int(sys.stdin.read()), 'Last.')", prompt="{{ item }}")
    workflow["nodes"]["ask"]["for_each"] = [1, 600_000]
    project.run(workflow).exits(0)
    short, long = words(page(project)).partition("Nodes")[2].split("Transcript")[1:]
    assert "First. x Last." in short and re.match(r" First\. [x ]+The middle is left out.*stdout.log [x ]+Last", long)


@pytest.mark.parametrize("key", ["app-14", "app#14"])
def test_a_fan_out_in_a_backlogs_item_points_to_its_failed_item_whatever_the_key(project, key):
    nodes = {"lint": {"for_each": ["a"], "run": "false"}}
    project.run({"nodes": {"fix": {"for_each": [key], "once_per": "item", "nodes": nodes}}}).exits(1)
    assert f"lint 1 item · failure at lint[{key}][0: a]" in words(page(project))
