"""The HTML report of a large run, beside `show --json`."""

import json

from tests.benchmarks.bench import MIB, Row


def _tool_call(name):
    """No two are alike, so that nothing is gained by remembering one."""
    call = {"type": "tool_use", "id": name, "name": "Bash", "input": {"command": f"make {name}"}}
    printed = "".join(f"src/{name}.c:{line}: compiled\n" for line in range(60))
    said = {"type": "assistant", "message": {"content": [{"type": "text", "text": f"Now {name}."}, call]}}
    result = {
        "type": "user",
        "message": {"content": [{"type": "tool_result", "tool_use_id": name, "content": printed}]},
    }
    return f"{json.dumps(said)}\n{json.dumps(result)}\n"


def report(bench):
    streams, page = bench.root / "streams", bench.root / "report.html"
    streams.mkdir()
    nodes = {
        "call": {
            "for_each": list(range(1000)),
            "permissions": "read-only",
            "prompt": f"stream {streams}/{{{{ item }}}}",
        }
    }
    contenders = ["sandrun", "report", "last", "-o", page], ["sandrun", "show", "last", "--json"]
    for name, count in (("that only answer", 0), ("with 3 tool calls each", 3)):
        for item in range(1000):
            (streams / str(item)).write_text("".join(_tool_call(f"part-{item}-{n}") for n in range(count)))
        bench.run(bench.sandrun("report", nodes))
        ours, shown = bench.medians(*map(bench.timed, contenders))
        figures = f"{ours:.2f} s for {page.stat().st_size / MIB:.1f} MiB; `show --json` {shown:.2f} s"
        yield Row(f"`report` of 1,000 calls {name}", figures, ours / shown, 3, "times `show --json`")
        bench.forget_runs()
