"""Reading a long call afterwards takes no more memory than reading a short one."""

import json

from tests.benchmarks.bench import MIB, Row


def _turn(number):
    call = {"type": "tool_use", "id": f"call-{number}", "name": "Bash", "input": {"command": f"make part-{number}"}}
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": "a line of what it printed\n" * 400}
    for kind, blocks in (("assistant", [{"type": "text", "text": "The next part."}, call]), ("user", [result])):
        yield json.dumps({"type": kind, "message": {"content": blocks}}) + "\n"


def transcripts(bench):
    file, block = bench.root / "stream.jsonl", "".join(line for number in range(100) for line in _turn(number))
    measured = {}
    for size in (MIB, 200 * MIB):
        with file.open("w") as stream:
            stream.writelines([block] * (size // len(block) + 1))
        bench.run(bench.sandrun("stream", {"call": {"prompt": f"stream {file}"}}))
        measured[size] = [bench.run(["sandrun", command, "last", "call"]) for command in ("logs", "show")]
        bench.forget_runs()
    for command, short, long in zip(("logs", "show"), *measured.values(), strict=True):
        figures = f"{long.peak_mib:.0f} MiB in {long.seconds:.1f} s; for 1 MB, {short.peak_mib:.0f} MiB"
        yield Row(f"Memory of `{command}` for a 200 MB stream", figures, long.peak_mib - short.peak_mib, 5, "MiB more")
