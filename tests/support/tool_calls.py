"""A stand-in for claude whose script can also `use` a tool and get its result."""

import textwrap

from tests.support.agents import fake_claude

_USE = """
def use(name, command, printed, is_error=False):
    call = str(time.monotonic_ns())
    assistant({"type": "tool_use", "id": call, "name": name, "input": {"command": command}})
    block = {"type": "tool_result", "tool_use_id": call, "content": printed, "is_error": is_error}
    emit(type="user", message={"content": [block]})
"""


def fake_claude_with_tools(project, script):
    fake_claude(project, _USE + textwrap.dedent(script))
