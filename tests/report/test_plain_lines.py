"""What a log gets: the heartbeat, -v and -q."""

import json
import re

import pytest

from tests.support.agents import fake_claude, one_agent
from tests.support.project import CLIS, FIXTURES, wait_for


@pytest.mark.slow
def test_a_heartbeat_says_what_is_running_and_how_long_it_has_been_idle(project):
    fake_claude(project, "say('Hm.', 1500); tool()\nwhile not switch('go'): time.sleep(0.01)\nanswer('Done.')")
    log = project.side / "log"
    with log.open("w") as stderr:
        running = project.start_run(one_agent(for_each=[1]), "--heartbeat", "200ms", stderr=stderr)
    wait_for(lambda: "idle" in log.read_text())
    project.flip("go")
    project.finish(running).exits(0)
    beat = r"Still running after \d+s, 1.5k tok\n  \[ask\] 0 of 1 items done\n"
    assert re.search(beat + r"  \[ask\[0: 1\]\] running for \d+s, idle \d+s of 10m, Edit a.py\n", log.read_text())
    assert "\x1b" not in log.read_text()


@pytest.mark.parametrize("cli", CLIS)
def test_verbose_streams_each_clis_text_once_and_its_tool_calls(project, cli):
    name = "background-tool-finishes" if cli == "claude" else "tool"
    (project.side / "stream").write_text(
        json.loads((FIXTURES / f"transcripts/{cli}/{name}.json").read_text())["stdout"]
    )
    project.program(cli, 'cat "$SIDE/stream"')
    ran = project.run(one_agent(cli, on_denied="warn"), "-v").exits(0)
    turns = 2 if cli == "claude" else 1
    assert ran.err.count(f"[ask] | {ran.output}\n") == turns and "[ask] tool: " in ran.err


def test_verbose_does_not_clip_a_long_answer(project):
    fake_claude(project, "answer('\\n'.join(map(str, range(500))))")
    assert "[ask] | 498\n[ask] | 499\n" in project.run(one_agent(), "-v").exits(0).err


def test_quiet_shows_errors_and_nothing_else(project):
    warns = {"repeat": {"max": 1, "until": "false", "on_max": "succeed"}, "value": 1}
    assert project.run({"nodes": {"a": warns}}, "-q").exits(0).err == ""
    ran = project.run({"nodes": {"a": warns, "b": {"fail": "first"}}, "finally": {"c": {"fail": "second"}}}, "-q")
    assert ran.exits(1).err.startswith("[c] error: clean-up failed too: second\nFailError: first\n")


def test_a_flood_of_messages_is_all_shown_logged_and_counted_but_not_all_journalled(project):
    block = '{"type": "text", "text": f"line {n}"}'
    event = f'{{"type": "assistant", "message": {{"id": n, "content": [{block}], "usage": {{"input_tokens": 1}}}}}}'
    fake_claude(project, f"print('\\n'.join(json.dumps({event}) for n in range(5000))); result('', tokens=0)")
    ran = project.run(one_agent(), "-v").exits(0)
    assert re.findall(r"\| line (\d+)", ran.err) == list(map(str, range(5000)))
    assert (ran.output, ran.json["usage"]["input_tokens"]) == ("line 4999", 5000)
    assert project.everything_recorded().count('"text": "line') == 5000 and len(project.events()) < 1000


@pytest.mark.slow
def test_the_summary_of_a_long_loop_adds_up_as_the_json_result_does(project):
    fake_claude(project, "fail('busy') if int(prompt) % 2 else answer('Done.')")
    ask = one_agent(prompt="{{ item }}", on_error="continue")
    whole = project.run({"nodes": {"each": {"for_each": "range(30)", "max_parallel": 1, **ask, "output": ""}}}).exits(0)
    lean = project.sandrun("run", "flow.yaml").exits(0)
    summaries = [re.sub(r"^Run.*after \S+|show \w+", "", ran.err[ran.err.index("Run ") :]) for ran in (whole, lean)]
    assert summaries[0] == summaries[1] and "and 7 more" in lean.err and "3,000 tokens in, 0 out, $7.5000" in lean.err


@pytest.mark.parametrize("variable", ["TF_BUILD", "TEAMCITY_VERSION"])
def test_the_output_gives_no_command_to_azure_pipelines_or_teamcity(project, variable):
    project.write("flow.yaml", {"nodes": {"a": {"value": "##vso[task.complete] ##teamcity[message]"}}})
    ran = project.sandrun("run", "flow.yaml", env={variable: "True"}).exits(0)
    assert ran.out == "##vso [task.complete] ##teamcity [message]\n"
