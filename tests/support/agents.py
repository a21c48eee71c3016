"""Stand-ins for agent CLIs: small real programs that print a CLI's stream."""

import json
import textwrap

from tests.support.project import whole_lines

SIGNAL = "<promise>COMPLETE</promise>"

_CLAUDE_PRELUDE = """
prompt = sys.stdin.read()
session = next((word[9:] for word in sys.argv if word.startswith("--resume=")), f"session-{os.getpid()}")
with open(os.environ["SIDE"] + "/calls", "a") as calls:
    calls.write(json.dumps({"argv": sys.argv[1:], "prompt": prompt}) + "\\n")
call_number = len(open(os.environ["SIDE"] + "/calls").readlines())

def emit(**event):
    sys.stdout.write(json.dumps(event) + "\\n")

def assistant(block, tokens=0):
    emit(type="assistant", message={"id": str(time.time()), "content": [block], "usage": {"input_tokens": tokens}})

def say(text, tokens=0):
    assistant({"type": "text", "text": text}, tokens)

def tool(name="Edit"):
    assistant({"type": "tool_use", "name": name, "input": {"file_path": "a.py"}})

def result(text, tokens=100, usd=0.25, **more):
    usage = {"input_tokens": tokens, "output_tokens": 0}
    emit(type="result", result=text, session_id=session, usage=usage, total_cost_usd=usd, **more)

def answer(text, **more):
    say(text)
    result(text, **more)

def fail(text, status=None, **more):
    result(text, is_error=True, api_error_status=status, **more)
    sys.exit(1)

def retry(status, wait_ms=0):
    emit(type="system", subtype="api_retry", error="some_error", error_status=status, retry_delay_ms=wait_ms)

def switch(name):
    return os.path.exists(os.environ["SIDE"] + "/" + name)

def hang():
    time.sleep(1000)

emit(type="system", subtype="init", session_id=session)
"""


def fake_claude(project, script):
    """Put a `claude` on PATH that runs `script`, with the functions above."""
    project.python_program("claude", _CLAUDE_PRELUDE + textwrap.dedent(script))


def calls(project):
    return [json.loads(line) for line in whole_lines(project.side / "calls")]


def one_agent(agent="claude", prompt="Do it.", **keys):
    return {"nodes": {"ask": {"agent": agent, "prompt": prompt, **keys}}}


def text_agent(project, script, **keys):
    """A workflow with one node on a declared provider that runs this Python script."""
    project.python_program("mine", script)
    return {"providers": {"mine": {"command": ["mine"]}}, **one_agent("mine", **keys)}
