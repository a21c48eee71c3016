from importlib.resources import files

from sandrun.report.terminal import put_text


def guide() -> None:
    """Print one page with all that it takes to write a workflow.

    \b
    Examples:
      sandrun guide | less
      sandrun guide > SANDRUN.md    for a coding agent to read
    """
    put_text(files("sandrun").joinpath("guide.md").read_text(encoding="utf-8").rstrip("\n"))
