"""Secrets in the files that an agent reads, and in the names of those that it changes."""

import random
import textwrap
from base64 import b64encode

import pytest

from tests.support.agents import calls, fake_claude, one_agent
from tests.support.tool_calls import fake_claude_with_tools

TOKEN = "q8Zr2mX7vK4pLd93"
KEY_LINES = textwrap.wrap(b64encode(random.Random(1).randbytes(2401)).decode(), 64)


@pytest.mark.parametrize("on_error", ["stop", "continue"])
def test_what_a_killed_agent_has_read_is_in_nothing_that_is_printed_for_people(project, on_error):
    key = ["-----BEGIN PRIVATE KEY-----", *KEY_LINES, "-----END PRIVATE KEY-----"]
    (project.side / "key").write_text("".join(f"{number:6}\t{line}\n" for number, line in enumerate(key, 1)))
    (project.side / "env").write_text(f'DEBUG=true\nSHOP_API_KEY="{TOKEN}"\n')
    script = """
        for name in ("key", "env"):
            use("Bash", f"cat {name}", open(os.environ["SIDE"] + "/" + name).read())
        os.kill(os.getpid(), 9)
    """
    fake_claude_with_tools(project, script)
    project.write("flow.yaml", one_agent(on_error=on_error))
    summary = project.side / "summary"
    actions = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(summary)}
    views = [project.sandrun("run", "flow.yaml", "-v", env=actions).err]
    for command in ("show last ask", "logs last", "logs last --full", "report last -o -"):
        views.append(project.sandrun(*command.split()).exits(0).out)
    assert all("SHOP_API_KEY=" in view for view in views)
    printed = "\n".join([*views, summary.read_text(), project.sandrun("show", "last").out])
    assert [secret for secret in (TOKEN, *KEY_LINES) if secret[-8:] in printed] == []
    assert TOKEN in project.sandrun("logs", "last", "--raw").out


def test_a_secret_in_a_changed_files_name_is_not_recorded_and_the_work_is_still_reused(repo):
    fake_claude(repo, "open('page?token=' + os.environ['API_TOKEN'], 'w').write('x'); answer('Done.')")
    workflow = {"nodes": {**one_agent()["nodes"], "gate": {"run": "switch go"}}}
    repo.run(workflow, env={"API_TOKEN": TOKEN}).exits(1)
    assert "page?token=***[secret:API_TOKEN]" in repo.sandrun("show", "last", "ask").exits(0).out
    assert TOKEN not in repo.sandrun("report", "last", "-o", "-").exits(0).out
    repo.flip("go")
    repo.write("tracked.txt", "changed from outside")
    repo.resume(env={"API_TOKEN": TOKEN}).exits(0)
    assert len(calls(repo)) == 1
    assert TOKEN not in repo.everything_recorded()
