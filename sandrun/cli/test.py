from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sandrun import limits
from sandrun.cli.exits import SUCCEEDED
from sandrun.errors import UsageError
from sandrun.report.terminal import put, say
from sandrun.text import to_bytes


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
        from sandrun.cli.cases import run_test_files

        return run_test_files(paths or [Path()], junit)
    if paths or junit:
        raise UsageError("--from-run prints a case and runs none, so it takes no PATH and no --junit")
    from sandrun.records.store import Store
    from sandrun.testing.recorded import case_from

    put([text := case_from(Store().find(from_run))])
    if len(to_bytes(text)) > limits.FILE_BYTES:
        say(f"warning: the case passes the limit of {limits.in_mib(limits.FILE_BYTES)} for a file; shorten its stubs")
    return SUCCEEDED
