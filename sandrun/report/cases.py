"""The results of `sandrun test`, for people and as JUnit XML."""

import re
from dataclasses import dataclass, field
from textwrap import indent
from xml.etree import ElementTree

from sandrun.report.terminal import coloured, inert, one_line, put_styled, put_text, without_controls
from sandrun.testing.running import CaseResult
from sandrun.text import plural

_STDOUT = 1
_MOST_CHARACTERS = 4000


@dataclass
class FileResult:
    file: str
    cases: list[CaseResult] = field(default_factory=list)
    unreached: list[str] = field(default_factory=list)
    refusal: str | None = None
    """Why none of its cases ran."""


def explain_failure(case: CaseResult) -> str:
    def labelled(label: str, text: str) -> str:
        if len(text) > _MOST_CHARACTERS:
            half = _MOST_CHARACTERS // 2
            text = f"{text[:half]}\n[... {len(text) - 2 * half:,} characters ...]\n{text[-half:]}"
        return f"  {label:<10}{indent(text, ' ' * 12).lstrip()}"

    found = (
        f"{what}\n{labelled('expected', wanted)}\n{labelled('got', got)}" for what, wanted, got in case.differences
    )
    return "\n".join([*case.problems, *found])


def put_case(file: str, case: CaseResult) -> None:
    verdict = coloured("ok    ", "green", _STDOUT) if case.passed else coloured("FAILED", "red", _STDOUT)
    place = "" if case.passed else f" ({file}:{case.line})"
    put_styled([f"  {verdict} ", inert(one_line(case.name) + place), "\n"])
    if not case.passed:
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
        element.set("time", f"{sum(float(each.get('time', 0)) for each in element.iter('testcase')):.3f}")
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"


def _add_fault(case: ElementTree.Element, tag: str, text: str) -> None:
    ElementTree.SubElement(case, tag, message=one_line(_as_xml_text(text))).text = _as_xml_text(text)


def _as_xml_text(text: str) -> str:
    return re.sub("[\ufffe\uffff]", "", without_controls(text))
