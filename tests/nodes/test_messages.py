"""`nodes.ID.messages`, and tool results under `-v`."""

import json

from tests.providers.test_replayed_logs import FALSE_CLAIM, TOOLS
from tests.support.agents import calls, fake_claude, one_agent

SECRET = 'pa"ss\\wörd-0123456789'


def test_verbose_shows_each_result(project):
    fake_claude(project, FALSE_CLAIM)
    err = project.run(one_agent(), "-v").exits(0).err
    assert "[ask] result: FAILED, exit code 127\n[ask]   bash: pytest: command not found\n" in err
    assert "88 lines left out" in err
    assert "result:" not in project.run(one_agent()).exits(0).err


def test_messages_keep_their_secrets_across_a_resume_and_no_reader_sees_them(project):
    fake_claude(
        project, TOOLS + "key = os.environ['API_TOKEN']; say(key); run('a', 'env'); got('a', key); answer('Done.')"
    )
    project.env["API_TOKEN"] = SECRET
    workflow = one_agent()
    workflow["nodes"]["gate"] = {"run": "switch go"}
    workflow["nodes"]["keep"] = {"run": 'cat > "$SIDE/kept"', "stdin": "{{ nodes.ask.messages | tojson }}"}
    seen = project.run(workflow, "-v").exits(1).err
    project.flip("go")
    project.resume().exits(0)
    assert json.loads((project.side / "kept").read_text()) == [SECRET, "Done."]
    assert len(calls(project)) == 1
    seen += project.sandrun("logs", "last").out + project.sandrun("show", "last", "ask").out
    assert "result 1" in seen and "0123456789" not in seen


def test_a_message_that_reaches_a_secret_variable_is_masked(project):
    fake_claude(project, "say('tok-9f8e7d6c5b4a'); answer('Done.')")
    workflow = one_agent()
    workflow["nodes"]["use"] = {"run": '[ "${#API_TOKEN}" = 16 ]', "env": {"API_TOKEN": "{{ nodes.ask.messages[0] }}"}}
    ran = project.run(workflow, "-v").exits(0)
    assert "9f8e7d6c5b4a" not in ran.err + str(project.everything_recorded())


def test_messages_of_rounds_items_failures_and_plain_text(project):
    fake_claude(project, "say(prompt); fail('no') if prompt == 'bad' else answer('Done.')")
    ran = project.run("""
        defaults: {agent: claude}
        nodes:
          loop:
            prompt: "{{ iteration.previous.loop.messages[0] if iteration.number > 1 else '' }}x"
            repeat: {max: 2, until: iteration.number == 2}
          each: {for_each: [a], prompt: "{{ item }}", worktree: false}
          bad: {prompt: bad, on_error: continue}
          plain: {agent: echo, prompt: hi}
        output:
          - "{{ nodes.loop.messages }}"
          - "{{ nodes.each.results[0].messages }}"
          - "{{ nodes.bad.messages }}"
          - "{{ nodes.plain.messages }}"
    """).exits(0)
    assert ran.output == [["xx", "Done."], ["a", "Done."], ["bad"], ["hi"]]


def test_only_an_agent_has_messages(project):
    ran = project.run({"nodes": {"a": {"run": "true"}}, "output": "{{ nodes.a.messages }}"}).exits(2)
    assert "`a` has no `messages`, as it is not an agent node" in ran.err


def test_a_stub_gives_messages(project):
    project.write("flow.yaml", {**one_agent(), "output": "{{ nodes.ask.messages | join('+') }}"})
    case = {"stubs": {"ask": {"messages": ["First."], "output": "Done."}}, "expect": {"output": "First.+Done."}}
    project.write("flow.test.yaml", {"cases": {"all": case}})
    project.sandrun("test", "flow.yaml").exits(0)
