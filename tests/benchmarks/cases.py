"""Each case yields rows: what was measured, the figures, and the ratio or amount against its target."""

import json
import os
import pty
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress

import psutil

from tests.benchmarks.bench import HERE, Row
from tests.benchmarks.hopeless_calls import hopeless_calls
from tests.benchmarks.landing import landing
from tests.benchmarks.report import report
from tests.benchmarks.soak import soak
from tests.benchmarks.transcripts import transcripts
from tests.benchmarks.trees import added_files, editing_calls, many_files, untracked_data


def chain(count):
    return {f"call-{number}": {"prompt": "answer"} for number in range(count)}


def one_call(bench):
    contenders = bench.sandrun("one", chain(1)), bench.sandcastle("chain", 1, "answer")
    libraries = [sys.executable, HERE / "bare_stack.py", contenders[0][2]]
    ours, theirs, bare = bench.medians(*map(bench.timed, (*contenders, libraries)), rounds=3 * bench.rounds)
    figures = f"{ours:.3f} s; Sandcastle {theirs:.3f} s; the libraries alone {bare:.3f} s"
    yield Row("One instant call", figures, ours / theirs, 0.65, "of Sandcastle")


def commands(bench):
    run = bench.sandrun("one", chain(1))
    once, retry = bench.medians(bench.timed(run), bench.timed(["sandrun", "retry", run[2]]), rounds=3 * bench.rounds)
    yield Row("`retry` on a run that succeeds", f"{retry:.3f} s; `run` {once:.3f} s", retry / once, 1.25, "times `run`")
    empty = "import os, typer\ndef main(flag: bool = False): os._exit(0)\ntyper.run(main)"
    for words in ("--version", "runs", "show last", "logs last"):
        contenders = ["sandrun", *words.split()], *([sys.executable, "-c", code] for code in ("import typer", empty))
        ours, bare, floor = bench.medians(*map(bench.timed, contenders), rounds=2 * bench.rounds)
        figures = f"{ours:.3f} s; importing Typer {bare:.3f} s; a Typer command that does nothing {floor:.3f} s"
        yield Row(f"`{words}`", figures, ours / bare, 1.7, "times importing Typer")


def further_calls(bench):
    contenders = [bench.sandrun(f"chain-{count}", chain(count)) for count in (1, 51)]
    contenders += [bench.sandcastle("chain", count, "answer") for count in (1, 51)]
    contenders += [["sh", "-c", f"for i in $(seq {count}); do echo answer | claude; done"] for count in (1, 51)]
    times = bench.medians(*map(bench.timed, contenders))
    ours, theirs, shell = ((long - short) / 50 * 1000 for short, long in zip(times[::2], times[1::2], strict=True))
    figures = f"{ours:.1f} ms; Sandcastle {theirs:.0f} ms; sh {shell:.1f} ms"
    yield Row("Each further call in a chain", figures, ours / theirs, 0.05, "of Sandcastle")


def calls_at_once(bench):
    node = {"for_each": "range(100)", "prompt": "sleep 1", "max_parallel": 100}  # Or editing items take turns.
    contenders = (
        bench.sandrun("together", {"call": node}, max_parallel=100),
        ["bash", "-c", "for i in {1..100}; do claude <<< 'sleep 1' & done; wait"],
        bench.sandcastle("together", 100, "sleep 1"),
    )
    ours, bash, theirs = bench.medians(*map(bench.timed, contenders))
    figures = f"{ours:.2f} s; bash {bash:.2f} s; Sandcastle {theirs:.1f} s"
    yield Row("100 calls of 1 s at once", figures, ours / bash, 1.7, "times bash")


def _events(kind):
    """A thousand lines of 200 bytes."""
    for number in range(1000):
        block = {"type": "text", "text": "TEXT"}
        event = {
            "deltas": {"type": "stream_event", "event": {"type": "content_block_delta", "index": 0, "delta": block}},
            "whole messages": {"type": "assistant", "message": {"id": f"m{number}", "content": [block]}},
        }[kind]
        line = json.dumps(event, separators=(",", ":")) + "\n"
        yield line.replace("TEXT", (f"word {number} " * 40)[: 204 - len(line)])


def streams(bench):
    idle = bench.run(bench.sandrun("one", chain(1))).peak_mib
    for kind in ("deltas", "whole messages"):
        file, block = bench.root / "stream.jsonl", "".join(_events(kind))
        with file.open("w") as stream:
            stream.writelines([block] * 1000)

        def sandrun(task="stream", file=file):
            measured = bench.run(bench.sandrun("stream", {"call": {"prompt": f"{task} {file}"}}))
            bench.forget_runs()
            return measured

        reader = [sys.executable, HERE / "bare_reader.py", f"stream {file}", bench.root / "bare.log"]
        ours, bare = bench.medians(lambda: sandrun().seconds, bench.timed(reader))
        yield Row(f"200 MB of {kind}", f"{ours:.2f} s; bare reader {bare:.2f} s", ours / bare, 2, "times the reader")
        peak = sandrun("stream-five-times").peak_mib
        yield Row(f"Memory for 1 GB of {kind}", f"{peak:.0f} MiB; idle {idle:.0f} MiB", peak - idle, 20, "MiB more")


def failing_fast(bench):
    started, trigger = bench.root / "started", bench.root / "trigger"
    started.mkdir()
    os.mkfifo(trigger)

    def await_siblings():
        while len(list(started.iterdir())) < 50:
            time.sleep(0.05)
        time.sleep(0.3)
        for mark in started.iterdir():
            mark.unlink()

    def sandrun():
        nodes = {f"call-{number}": {"needs": [], "prompt": f"wait {started}"} for number in range(50)}
        runner = bench.start(
            bench.sandrun("fail", {**nodes, "bad": {"needs": [], "prompt": f"fail {trigger}"}}, max_parallel=51)
        )
        await_siblings()
        began = time.perf_counter()
        trigger.write_text("now\n")
        assert runner.wait() == 1
        return time.perf_counter() - began

    def bare():
        agents = [bench.start(["claude"], stdin=subprocess.PIPE, start_new_session=True) for _ in range(50)]
        for agent in agents:
            with agent.stdin:
                agent.stdin.write(f"wait {started}".encode())
        await_siblings()
        began = time.perf_counter()
        for agent in agents:
            os.killpg(agent.pid, signal.SIGTERM)
        for agent in agents:
            agent.wait()
        return time.perf_counter() - began

    ours, floor = bench.medians(sandrun, bare)
    figures = f"{ours:.3f} s; bare kill and wait {floor:.3f} s"
    yield Row("Failure to exit, 50 siblings", figures, ours, max(0.3, 3 * floor), "s")


def scaling(bench):
    def nodes(count):
        links = {f"call-{n}": {"prompt": f"answer {{{{ nodes.call-{n - 1}.output }}}}"} for n in range(1, count - 1)}
        return {**chain(1), **links}

    def items(count):
        return {"call": {"for_each": f"range({count})", "prompt": "answer {{ item }}", "max_parallel": 4}}

    for shape in (nodes, items):
        # It fails at its very end, so that a resume has all to reuse.
        files = [bench.workflow(f"{shape.__name__}-{n}", {**shape(n), "end": {"fail": "No."}}) for n in (1000, 10_000)]
        for step, (command, *flags), code in (
            ("Load", ["validate"], 0),
            ("Run", ["run"], 1),
            ("Resume", ["run", "--resume"], 1),
        ):
            contenders = [bench.timed(["sandrun", command, file, *flags], code=code) for file in files]
            small, large = bench.medians(*contenders, rounds=1 if step != "Load" else None)
            case = f"{step} 10,000 {shape.__name__}"
            yield Row(case, f"{large:.2f} s; 1,000 take {small:.2f} s", large / small, 12, "times 1,000")
        bench.forget_runs()


def stored_runs(bench):
    run = bench.sandrun("stored", {"end": {"fail": "No."}}, max_attempts=1000)
    homes = [{"SANDRUN_HOME": str(bench.root / f"stored-{count}")} for count in (10, 10_000)]
    for home, count in zip(homes, (10, 10_000), strict=True):
        bench.run(run, code=1, env=home)
        (oldest,) = (bench.root / f"stored-{count}/runs").glob("[!.]*")
        header, rest = (oldest / "events.jsonl").read_text().split("\n", 1)
        for number in range(1, count):
            copy = oldest.with_name(f"{number:010x}")
            created = {**json.loads(header), "run_id": copy.name, "inputs_digest": str(number), "time": time.time()}
            copy.mkdir()
            (copy / "events.jsonl").write_text(f"{json.dumps(created)}\n{rest}")
    for name, argv, code in (("run --resume", [*run, "--resume"], 1), ("runs", ["sandrun", "runs"], 0)):
        few, many = bench.medians(*(bench.timed(argv, code=code, env=home) for home in homes), rounds=2 * bench.rounds)
        yield Row(f"`{name}` with 10,000 runs", f"{many:.2f} s; with 10, {few:.2f} s", many / few, 1.5, "times 10 runs")


def remembered_keys(bench):
    """Each key has a row of its own, with a cost of its own, as after years of nights."""
    backlog = {"for_each": "range(10)", "once_per": "item", "prompt": "answer"}
    run = bench.sandrun("backlog", {"issue": backlog})
    homes = [{"SANDRUN_HOME": str(bench.root / f"remembered-{count}")} for count in (10, 10_000)]
    for home in homes:
        bench.run(run, env=home)
    (file,) = (bench.root / "remembered-10000/backlogs").glob("*.sqlite")
    copy = "INSERT INTO items SELECT backlog, ?, ?, state, run, is_listed, branch, ?, ?, ?, progress FROM items LIMIT 1"
    note = "The dates before 1970 are now kept as signed seconds, and a test covers them."
    usages = {key: json.dumps({"input_tokens": key, "usd": key / 9999}) for key in range(10, 10_000)}
    with closing(sqlite3.connect(file)) as memory, memory:
        memory.executemany(copy, ((key, f"Issue {key}", f"{key:040x}", note, usage) for key, usage in usages.items()))
    for name, argv in (("run", run), ("items", ["sandrun", "items", run[2]])):
        few, many = bench.medians(*(bench.timed(argv, env=home) for home in homes), rounds=3 * bench.rounds)
        figures = f"{many:.2f} s; with 10, {few:.2f} s"
        yield Row(f"`{name}` with 10,000 remembered keys", figures, many / few, 1.3, "times 10 keys")


def waiting(bench):
    screen, terminal = pty.openpty()

    def drain():
        with suppress(OSError):
            while os.read(screen, 65536):
                pass

    def cpu_seconds(processes):
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    threading.Thread(target=drain, daemon=True).start()
    nodes = {"call": {"prompt": "sleep 1000"}, **chain(30)}
    for name, stderr, target in (("plain lines", subprocess.DEVNULL, 1), ("live view", terminal, 3)):
        runner = bench.start(bench.sandrun("silent", nodes), stderr=stderr)
        time.sleep(3)
        processes = [psutil.Process(runner.pid), *psutil.Process(runner.pid).children(recursive=True)]
        before = cpu_seconds(processes)
        time.sleep(20)
        used = cpu_seconds(processes) - before
        runner.terminate()
        runner.wait()
        yield Row(f"A silent agent, {name}", f"{used * 1000:.0f} ms of CPU in 20 s", used * 5, target, "% of a core")
    os.close(terminal)


def workflow_tests(bench):
    """Every fourth case takes an error path."""
    nodes = {f"call-{n}": {"prompt": f"answer {{{{ inputs.task }}}} {n}"} for n in range(7)}
    nodes["call-6"]["on_error"] = {"fallback": "none"}
    nodes |= {f"check-{n}": {"run": "true"} for n in range(3)}
    file = bench.workflow("tested", nodes, inputs={"task": {}})
    cases = {}
    for number in range(100):
        stubs = {name: {"output": f"answer {number}"} for name in nodes}
        expect = {"output": f"answer {number}", "prompts": {"call-0": {"contains": f"task {number}"}}}
        if number % 4 == 0:
            stubs["call-6"], expect["nodes"] = {"error": {"kind": "rate_limit"}}, {"call-6": {"handled": "fallback"}}
        cases[f"case {number}"] = {"inputs": {"task": f"task {number}"}, "stubs": stubs, "expect": expect}
    file.with_suffix(".test.yaml").write_text(json.dumps({"cases": cases}, indent=1))
    tests, run = bench.medians(*map(bench.timed, (["sandrun", "test", file], ["sandrun", "run", file, "-i", "task=x"])))
    yield Row("100 test cases of ten nodes", f"{tests:.2f} s; one run {run:.2f} s", tests / run, 10, "times one run")


CASES = (
    one_call,
    further_calls,
    commands,
    calls_at_once,
    streams,
    failing_fast,
    hopeless_calls,
    scaling,
    untracked_data,
    added_files,
    editing_calls,
    many_files,
    stored_runs,
    remembered_keys,
    transcripts,
    report,
    workflow_tests,
    waiting,
    landing,
    soak,
)
