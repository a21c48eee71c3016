"""`test`: runs the cases of the test files in one scratch folder, and reports for people and as JUnit XML."""

import asyncio
import os
import re
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import indent
from typing import Annotated
from xml.etree import ElementTree

from typer import Argument, Option

from sandrun import limits
from sandrun.cli.exits import FAILED, REFUSED, SECRETS, SUCCEEDED, annotate_on_github, ending_signals
from sandrun.errors import UsageError, WorkflowError
from sandrun.process.loop import run_loop
from sandrun.process.spawn import Spawner
from sandrun.records.store import Store
from sandrun.report.terminal import coloured, inert, one_line, put, put_styled, put_text, say, without_controls
from sandrun.testing.recorded import case_from
from sandrun.testing.scratch import Scratch, SharedSpawner
from sandrun.testing.suite import CaseResult, Suite, find_test_files, run_case
from sandrun.text import plural, to_bytes

_STDOUT = 1
_MOST_CHARACTERS = 4000


@dataclass(eq=False, repr=False)
class FileResult:
    """How the cases of one test file went."""

    file: str
    cases: list[CaseResult] = field(default_factory=list)
    unreached: list[str] = field(default_factory=list)
    """The ids of the nodes that no case reached."""
    refusal: str | None = None
    """Why none of its cases ran."""


def test(
    paths: Annotated[
        list[Path] | None,
        Argument(metavar="[PATH...]", help="Test files, workflows or folders; by default this folder.", readable=False),
    ] = None,
    junit: Annotated[
        Path | None, Option(metavar="PATH", help="Write the results as JUnit XML.", readable=False)
    ] = None,
    from_run: Annotated[str | None, Option(metavar="RUN", help="Print a case made from a recorded run.")] = None,
) -> int:
    """Run the cases in NAME.test.yaml against NAME.yaml, with stubs.

    \b
    Examples:
      sandrun test
      sandrun test workflows --junit results.xml
      sandrun test --from-run last
    """
    if from_run is None:
        return run_test_files(paths or [Path()], junit)
    if paths or junit:
        raise UsageError("--from-run prints a case and runs none, so it takes no PATH and no --junit")

    text = case_from(Store().find(from_run))
    put([text])
    if len(to_bytes(text)) > limits.FILE_BYTES:
        say(f"warning: the case passes the limit of {limits.in_mib(limits.FILE_BYTES)} for a file; shorten its stubs")
    return SUCCEEDED


def run_test_files(paths: list[Path], junit: Path | None) -> int:
    """Returns the exit code, or the negated number of the signal that ended the tests."""
    files = find_test_files(paths)
    if junit:
        _start_junit(junit)
    results: list[FileResult] = []
    with TemporaryDirectory(prefix="sandrun-test-", ignore_cleanup_errors=True) as folder:
        scratch = Scratch(Path(folder).resolve(), os.environ)
        os.environ.clear()
        os.environ.update(scratch.own_env)
        with closing(scratch), closing(SharedSpawner()) as spawner:
            signal = run_loop(_run_until_signal(files, scratch, spawner, results))
            if signal:
                return -signal
    if junit:
        junit.write_bytes(junit_xml(results))
    put_totals(results)
    if any(result.refusal for result in results):
        return REFUSED
    if all(case.passed for result in results for case in result.cases):
        return SUCCEEDED
    return FAILED


def _start_junit(file: Path) -> None:
    """Empties the JUnit file, so that an earlier run's results are never taken for this one's."""
    if file.suffix in (".yaml", ".yml"):
        raise UsageError(f"--junit: {file} would be overwritten with XML; name a file such as results.xml")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(b"")


async def _run_until_signal(files: list[Path], scratch: Scratch, spawner: Spawner, results: list[FileResult]) -> int:
    """Runs the test files and appends to `results`. Returns the signal that cut them short, or 0."""
    received: list[int] = []

    async def run_all() -> None:
        for file in files:
            results.append(await _run_file(file, scratch, spawner))

    def receive(number: int) -> None:
        if not received:
            received.append(number)
            work.cancel()

    work = asyncio.create_task(run_all())
    for number in ending_signals():
        asyncio.get_running_loop().add_signal_handler(number, receive, number)
    await asyncio.wait([work])
    if received:
        return received[0]
    work.result()
    return 0


async def _run_file(file: Path, scratch: Scratch, spawner: Spawner) -> FileResult:
    result = FileResult(str(file))
    try:
        suite = Suite(file)
    except WorkflowError as error:
        result.refusal = SECRETS.mask_text(str(error))
        say(result.refusal, "red")
        annotate_on_github(WorkflowError.__name__, result.refusal)
        return result
    put_text(result.file)
    for name in suite.cases:
        case = await run_case(suite, name, scratch, spawner)
        result.cases.append(case)
        put_case(result.file, case)
        if not case.passed:
            annotate_on_github(WorkflowError.__name__, f"{file}:{case.line}:1: {name}\n{explain_failure(case)}")
    reached = set().union(*(case.reached for case in result.cases))
    nodes = suite.workflow_for(next(iter(suite.cases.values()))).graph.nodes
    result.unreached = [name for name in nodes if name not in reached]
    put_unreached(result)
    return result


def explain_failure(case: CaseResult) -> str:
    def labelled(label: str, text: str) -> str:
        if len(text) > _MOST_CHARACTERS:
            half = _MOST_CHARACTERS // 2
            text = f"{text[:half]}\n[... {len(text) - 2 * half:,} characters ...]\n{text[-half:]}"
        return f"  {label:<10}{indent(text, ' ' * 12).lstrip()}"

    lines = list(case.problems)
    for what, expected, got in case.differences:
        lines += [what, labelled("expected", expected), labelled("got", got)]
    return "\n".join(lines)


def put_case(file: str, case: CaseResult) -> None:
    name = one_line(case.name)
    if case.passed:
        put_styled(["  ", coloured("ok    ", "green", _STDOUT), " ", inert(name), "\n"])
        return
    put_styled(["  ", coloured("FAILED", "red", _STDOUT), " ", inert(f"{name} ({file}:{case.line})"), "\n"])
    put_text(indent(explain_failure(case), " " * 9))


def put_unreached(result: FileResult) -> None:
    if result.unreached:
        put_text(f"  no case reached: {', '.join(result.unreached)}")


def put_totals(results: list[FileResult]) -> None:
    cases = [case for result in results for case in result.cases]
    passed = sum(case.passed for case in cases)
    refused = sum(bool(result.refusal) for result in results)
    parts = [f"{passed:,} passed", f"{len(cases) - passed:,} failed"]
    if refused:
        parts.append(f"{plural(refused, 'file')} refused")
    put_text(f"{plural(len(cases), 'case')}: {', '.join(parts)}")


def junit_xml(results: list[FileResult]) -> bytes:
    root = ElementTree.Element("testsuites", name="sandrun test")
    for result in results:
        file = _as_xml_text(result.file)
        suite = ElementTree.SubElement(root, "testsuite", name=file)
        if result.refusal:
            _add_fault(ElementTree.SubElement(suite, "testcase", name=file, classname=file), "error", result.refusal)
        for case in result.cases:
            about = {"classname": file, "file": file, "line": str(case.line), "time": f"{case.seconds:.3f}"}
            element = ElementTree.SubElement(suite, "testcase", about, name=_as_xml_text(case.name))
            if not case.passed:
                _add_fault(element, "failure", explain_failure(case))
    for element in (root, *root):
        for total, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            element.set(total, str(len(element.findall(f".//{tag}"))))
        seconds = sum(float(each.get("time", 0)) for each in element.iter("testcase"))
        element.set("time", f"{seconds:.3f}")
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"


def _add_fault(case: ElementTree.Element, tag: str, text: str) -> None:
    ElementTree.SubElement(case, tag, message=one_line(_as_xml_text(text))).text = _as_xml_text(text)


def _as_xml_text(text: str) -> str:
    return re.sub("[\ufffe\uffff]", "", without_controls(text))
