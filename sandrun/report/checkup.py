"""What `doctor` prints. It is no table, so that a command in it can be copied."""

import platform

from sandrun import __version__
from sandrun.engine.checkup import Finding
from sandrun.masking import Masker
from sandrun.report.inert import one_line
from sandrun.report.terminal import put_text


def put_findings(findings: list[Finding], masker: Masker) -> None:
    put_text(f"sandrun {__version__} on Python {platform.python_version()}, {platform.system()}\n")
    for each in findings:
        advice = one_line(masker.mask_text(each.advice), 500)
        put_text(f"{each.name:<10}{each.verdict:<10}{each.version:<10}{advice}".rstrip())
