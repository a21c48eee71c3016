from pathlib import Path
from typing import Annotated

from typer import Option

from sandrun.cli.exits import SECRETS
from sandrun.cli.flags import RunArgument
from sandrun.report.terminal import put_text, say
from sandrun.text import canonical_path, some


def export(
    run: RunArgument,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="A new zip file, or an earlier export.")],
) -> None:
    """Pack a run, with its work, to go on with it elsewhere.

    The file holds the record, artifacts, commits and uncommitted files. Only the record is masked.

    \b
    Example:
      sandrun export last -o ../run.zip
    """
    from sandrun.cli.declared_secrets import learn_secrets
    from sandrun.cli.records import warn
    from sandrun.maintenance.archive.exporting import export_run
    from sandrun.process.loop import run_loop
    from sandrun.records.store import Store

    folder = Store().find(run)
    learn_secrets(folder.read())
    exported = run_loop(export_run(folder, canonical_path(output), SECRETS))
    put_text(f"Exported run {folder.id} to {output}")
    put_text(f"Its record is masked. These parts are not masked: {', '.join(exported.not_masked) or 'none'}.")
    if exported.private:
        say(f"note: left out, as they may hold logins or your own data: {some(exported.private)}")
    if exported.ignored:
        say(f"note: written during the run, and left out as git ignores them: {some(exported.ignored)}")
    if exported.outside_git:
        warn(f"{exported.outside_git} is in no git repository, so its files are not in the export; copy them yourself")
    if exported.left_out:
        warn("left out, as an export holds no other repository, special file or link that leaves its folder:")
        say("\n".join(f"  {path}" for path in exported.left_out))
    if exported.with_secrets:
        warn(f"these files in the export hold a secret: {some(exported.with_secrets)}")
