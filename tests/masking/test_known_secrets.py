import json
import random
import stat
from urllib.parse import quote

import pytest

from sandrun.masking import Masker
from tests.support.agents import fake_claude, one_agent

SECRET = 'sk-Zq81"xw\\é/7Tpl0'


def leaks(text):
    return [part for part in ("Zq81", "7Tpl0") if part in text]


def test_masking_does_not_depend_on_where_chunks_are_cut_and_can_be_undone():
    generator = random.Random(1)
    for _ in range(300):
        masker = Masker()
        secrets = ["".join(generator.choices("XY\n", k=generator.randint(3, 6))) + "X" for _ in range(3)]
        for index, secret in enumerate(secrets):
            masker.add(f"n{index}", secret)
        data = "".join(
            generator.choices([*secrets, "X", "Y", " ", "***[secret:n0]", "***[secret::", "*"], k=20)
        ).encode()
        streamed, held, at = b"", b"", 0
        while at < len(data):
            size = generator.randint(1, 9)
            ready, held = masker.mask_chunk(held + data[at : at + size])
            streamed, at = streamed + ready, at + size
        streamed += masker.mask_bytes(held)
        assert streamed == masker.mask_bytes(data)
        assert not any(secret.encode() in streamed for secret in secrets)
        assert masker.unmask_bytes(streamed) == data


def test_no_secret_is_printed_or_stored_however_it_is_spelled_or_split(project):
    script = f"""
        secret = {SECRET!r}
        for character in secret: sys.stderr.write(character); time.sleep(0.005)
        for piece in (secret[:8], secret[8:]):
            emit(type="stream_event", event={{"type": "content_block_delta", "delta": {{"text": piece}}}})
        print({json.dumps(SECRET, ensure_ascii=False)!r}, {quote(SECRET, safe="")!r})
        print(json.dumps(json.dumps(secret, ensure_ascii=False), ensure_ascii=False))
        say("x" * 292 + secret)
        fail("rejected " + prompt)
    """
    fake_claude(project, script)
    workflow = {"inputs": {"key": {"secret": True}}, **one_agent(prompt="{{ inputs.key }}", args=["{{ inputs.key }}"])}
    ran = project.run(workflow, "-i", f"key={SECRET}", "-v", "--events", project.side / "events").exits(1)
    shown = project.sandrun("show", "last").out + (project.side / "events").read_text()
    assert leaks(ran.out + ran.err + shown + project.everything_recorded()) == []
    assert ran.error["reported"] == "rejected ***[secret:inputs.key]"
    assert "sandrun resume" in ran.err and "-i key=..." in ran.err


def test_which_variables_are_secret(project):
    masked = {"MY_API_KEY": "value-01", "GH_TOKEN": "value-02", "PGPASSWORD": "value-03", "LISTED": "v4"}
    plain = {"SHORT_TOKEN": "short", "KEYBOARD": "value-05", "SSH_KEY_PATH": "/value/06", "MAX_TOKENS": "10000000"}
    env = {**masked, **plain, "DATABASE": "db://user:value-07@host"}
    node = {"run": "echo " + " ".join(f"${name}" for name in [*env, "OWN_SECRET"]), "env": {"OWN_SECRET": "value-08"}}
    words = project.run({"secrets": ["LISTED"], "nodes": {"a": node}}, env=env).exits(0).output.split()
    assert words == [
        *(f"***[secret:{name}]" for name in masked),
        *plain.values(),
        "db://user:***[secret:DATABASE.password]@host",
        "***[secret:a.OWN_SECRET]",
    ]


def test_later_and_resumed_nodes_get_the_real_value_never_the_mask(project):
    workflow = """
        inputs: {key: {secret: true}, pin: {secret: true, type: integer}}
        nodes:
          small: {run: mark small; cat, stdin: "<{{ inputs.key }}> ***[secret:inputs.key]"}
          large: {run: mark large; seq 50000; cat, stdin: "{{ inputs.key | tojson }}"}
          number: {value: "{{ inputs.pin }}"}
          use:
            stdin: >-
              {{ nodes.small.output }} {{ nodes.large.stdout.split()[-1] | fromjson }}
              {{ nodes.number.output + 1 }}
            run: cat > $SIDE/got; switch go
    """
    flags = ["-i", f"key={SECRET}", "-i", "pin=918273645"]
    expected = f"<{SECRET}> ***[secret:inputs.key] {SECRET} 918273646"
    project.run(workflow, *flags).exits(1)
    assert (project.side / "got").read_text() == expected
    (project.side / "got").unlink()
    project.flip("go")
    assert "`key` is secret and was not stored" in project.resume().exits(2).err
    project.resume(*flags).exits(0)
    assert ((project.side / "got").read_text(), project.marks) == (expected, ["small", "large"])
    assert leaks(project.everything_recorded()) == [] and "918273645" not in project.everything_recorded()


def test_a_new_key_does_not_make_finished_work_run_again(project):
    workflow = "nodes: {a: {run: mark a, stdin: '{{ env.API_KEY }}'}, b: {run: 'test $API_KEY = the-new-key'}}"
    project.run(workflow, env={"API_KEY": "the-old-key"}).exits(1)
    project.resume(env={"API_KEY": "the-new-key"}).exits(0)
    assert project.marks == ["a"]


def test_a_secret_that_a_nodes_own_env_makes_known_does_not_stop_reuse(project):
    inner = {"use": {"env": {"API_KEY": "key-of-{{ item }}"}, "run": "mark use; echo $API_KEY"}}
    nodes = {"each": {"for_each": ["one", "two"], "nodes": inner}, "gate": {"run": "switch go"}}
    project.run({"nodes": nodes, "output": "{{ nodes.each.output == ['key-of-one', 'key-of-two'] }}"}).exits(1)
    project.flip("go")
    assert (project.resume().exits(0).output, project.marks) == (True, ["use", "use"])
    assert "key-of-one" not in project.everything_recorded()


def test_a_result_whose_secret_is_gone_is_made_again(project):
    project.run("nodes: {a: {run: mark a; echo $API_KEY}, b: {run: 'false'}}", env={"API_KEY": "the-old-key"}).exits(1)
    assert "holds the secret API_KEY" in project.resume().exits(1).err
    assert project.marks == ["a", "a"]


def test_a_refusal_does_not_show_a_secret(project):
    workflow = {
        "inputs": {"pin": {"secret": True, "type": "integer"}, "n": {"type": "integer"}},
        "nodes": {"a": {"value": 1}},
    }
    ran = project.run(workflow, "-i", "pin=Zq81", "-i", "n=key-7Tpl0", env={"API_KEY": "key-7Tpl0"}).exits(2)
    assert leaks(ran.out + ran.err) == []


def test_run_folders_are_private_whatever_the_umask(project):
    project.run(one_agent("echo"), umask=0).exits(0)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in [project.home, *project.home.rglob("*")]}
    assert modes == {0o700, 0o600}


def test_a_mask_on_stdout_is_named_and_a_guess_can_be_overruled(project):
    env = {"BUILD_TOKEN": "release-7", "PIN": "4711\n"}
    project.write("flow.yaml", "secrets: [PIN]\nnodes: {a: {run: 'seq 20000; printf \"$BUILD_TOKEN $PIN\"'}}")
    ran = project.sandrun("run", "flow.yaml", "-q", env=env).exits(0)
    assert "stdout has a mask in place of BUILD_TOKEN, PIN" in ran.err
    project.edit("secrets:", "not_secrets: [BUILD_TOKEN, PIN]\nsecrets:")
    ran = project.sandrun("run", "flow.yaml", "--json", env=env).exits(0)
    assert ran.output.endswith("\nrelease-7 ***[secret:PIN/trimmed]") and "in place of PIN;" in ran.err


def test_a_credential_in_an_input_is_not_stored_and_a_resume_asks_for_it(project):
    workflow = """
        inputs: {remote: {}, api_key: {default: the-default-key}}
        nodes: {gate: {run: switch go}, use: {run: [mark, "{{ inputs.remote }} {{ inputs.api_key }}"]}}
    """
    remote = "https://app:Zq81-word@example.invalid"
    assert "-i remote=...\n" in project.run(workflow, "-i", f"remote={remote}").exits(1).err
    project.flip("go")
    assert "`remote` is secret and was not stored" in project.resume().exits(2).err
    project.resume("-i", f"remote={remote}").exits(0)
    assert project.marks == [f"{remote} the-default-key"]
    assert "Zq81" not in project.everything_recorded() and "default-key" not in project.everything_recorded()


def test_bytes_that_are_not_utf_8_reach_other_nodes_and_stdout_also_after_a_resume(project):
    workflow = r"""
        nodes:
          small: {run: mark small; printf 'caf\351'}
          large: {run: seq 20000; printf '\377'}
          gate: {run: switch go}
          use:
            stdin: "{{ nodes.small.output }}{{ nodes.large.output[-1] }}"
            env: {TEXT: "{{ nodes.small.output }}"}
            run: [bash, -c, 'cat; printf %s "$TEXT$0"', "{{ nodes.small.stdout }}"]
          ask: {agent: echo, prompt: "{{ nodes.small.output }}"}
        output: "{{ nodes.use.output }} {{ nodes.ask.output }}"
    """
    project.run(workflow).exits(1)
    project.flip("go")
    ran = project.shell("sandrun resume last > $SIDE/out").exits(0)
    assert (project.side / "out").read_bytes() == b"caf\xe9\xffcaf\xe9caf\xe9 " + "caf\ufffd\n".encode()
    assert project.marks == ["small"] and "not UTF-8" in ran.err
    assert "TEXT" in project.sandrun("show", "last", "use").exits(0).out


@pytest.mark.parametrize("node", [[], ["ask"]])
def test_show_masks_what_looks_like_a_key_in_an_input(project, node):
    key = "sk-ant-api03-abcdefghij0123456789ABCDEF"
    project.write("change.diff", f'+++ b/settings.py\n+API_KEY = "{key}"\n')
    nodes = {"ask": {"agent": "echo", "prompt": "{{ inputs.diff }}", "output_schema": {"type": "null"}}}
    project.run({"inputs": {"diff": {}}, "nodes": nodes}, "-i", "diff=@change.diff").exits(1)
    shown = project.sandrun("show", "last", *node).exits(0).out
    assert "API_KEY" in shown and key not in shown
