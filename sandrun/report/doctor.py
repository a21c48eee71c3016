"""What `doctor` prints. It is no table, so that a command in it can be copied."""

import platform
import time

from sandrun import __version__
from sandrun.engine.admission.breaker import Outage
from sandrun.maintenance.doctor import Finding
from sandrun.masking import Masker
from sandrun.report.inert import one_line
from sandrun.report.terminal import put_text


def put_findings(findings: list[Finding], masker: Masker) -> None:
    put_text(f"sandrun {__version__} on Python {platform.python_version()}, {platform.system()}\n")
    for each in findings:
        advice = one_line(masker.mask_text(each.advice), 500)
        put_text(f"{each.name:<10}{each.verdict:<10}{each.version:<10}{advice}".rstrip())


def put_breakers(outages: list[Outage], masker: Masker) -> None:
    for each in outages:
        what = f"{each.title}: {each.describe(time.time())}; --no-breaker passes it. It last said: {each.cause}"
        put_text(f"{'breaker':<10}{'open':<20}{one_line(masker.mask_text(what), 500)}")
