"""`clean` and `doctor`: the commands that look after the machine, and what they print."""

import platform
import time
from collections.abc import Collection
from typing import Annotated

from typer import Argument, Option

from sandrun import __version__
from sandrun.breaker.circuit import Outage, open_breakers
from sandrun.cli.exits import FAILED, SECRETS, SUCCEEDED
from sandrun.cli.flags import duration_option
from sandrun.errors import UsageError
from sandrun.logins import COPIES_FOLDER
from sandrun.logins.keeping import recover_copies
from sandrun.maintenance.clean import (
    Cleaned,
    CleanedEngines,
    Rescued,
    clean_worktrees,
    remove_containers,
    remove_images,
    rescue_uncommitted_work,
)
from sandrun.maintenance.doctor import Finding, check_machine
from sandrun.masking import Masker
from sandrun.records.side_files import is_attended
from sandrun.records.state import owner_of
from sandrun.records.store import RunFolder, Store, home_folder
from sandrun.report.terminal import one_line, put_text
from sandrun.report.words import labelled
from sandrun.text import plural, some


def clean(
    run: Annotated[str | None, Argument(metavar="[RUN]", help="Give up only this run's worktrees.")] = None,
    force: Annotated[bool, Option("--force", help="With RUN, also those whose work would be lost.")] = False,
    older_than: Annotated[
        float | None, duration_option("--older-than", "Runs untouched for this long, as in 30d.")
    ] = None,
    keep: Annotated[int | None, Option(min=0, metavar="N", help="All but the N most recently active runs.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list what would go.")] = False,
) -> None:
    """Remove merged worktrees and left-over containers, and old runs if asked.

    With both options, a run must meet both. One that is live, waits for an answer or still has a worktree stays.
    A run takes with it the files that were kept from its worktrees, and a built image that no other run used.

    \b
    Examples:
      sandrun clean --older-than 30d --dry-run
      sandrun clean last --force
    """
    if run is None and force:
        raise UsageError("--force gives up one run's work; name the run, as in `sandrun clean last --force`")
    if run is None:
        _clean_all(older_than, keep, dry_run)
    elif older_than is None and keep is None:
        _give_up(run, force, dry_run)
    else:
        raise UsageError("name a run, or choose runs with --older-than and --keep, but not both")


def _verb(dry_run: bool) -> str:
    return "Would remove" if dry_run else "Removed"


def _give_up(run: str, force: bool, dry_run: bool) -> None:
    """Removes one run's worktrees. Without `force`, it keeps those whose work would be lost."""
    folder = Store().find(run, only_nearby=True)
    if folder.is_live() or is_attended(folder.path):
        raise UsageError(f"run {folder.id} is still running; end it first, with `sandrun stop {folder.id}`")
    if folder.is_waiting() and not force:
        raise UsageError(f"run {folder.id} waits for an answer; pass --force to give up its worktrees all the same")
    cleaned = clean_worktrees([folder], dry_run, loss="work" if force else "folders")
    verb = _verb(dry_run)
    put_cleaned(cleaned, verb)
    put_kept_files(cleaned, (), verb)
    if not force and any(each.folder and owner_of(each.folder) == folder.id for each in cleaned.kept):
        put_text(f"To give that work up too: sandrun clean {folder.id} --force")


def _clean_all(older_than: float | None, keep: int | None, dry_run: bool) -> None:
    """Removes left-over containers, merged worktrees and unused images, and the runs that the two limits choose."""
    store = Store()
    chosen = [
        folder
        for touched, folder in store.by_last_activity()[keep or 0 :]
        if older_than is None or touched <= time.time() - older_than
    ]
    removes_runs = older_than is not None or keep is not None
    waiting = {folder for folder in chosen if (removes_runs or folder.worktrees.exists()) and folder.is_waiting()}
    if waiting:
        put_text(f"Kept whole, as they wait for an answer: {some(sorted(folder.id for folder in waiting))}")
    chosen = [folder for folder in chosen if folder not in waiting]
    verb = _verb(dry_run)
    # Containers go first, as one may still be writing to a worktree.
    put_containers_and_images(remove_containers(store, dry_run), verb)
    if not dry_run:
        recover_copies(store.home / COPIES_FOLDER)
    # Between two attempts a run is not live, but `retry` or `wait` is about to go on with it.
    idle = [folder for folder in chosen if not is_attended(folder.path)]
    cleaned = clean_worktrees(idle, dry_run)
    if removes_runs:
        _remove_runs(store, chosen, idle, cleaned, dry_run)
        return
    put_cleaned(cleaned, verb)
    put_kept_files(cleaned, (), verb)
    put_containers_and_images(remove_images(store, (), dry_run), verb)
    put_text("To remove runs too, say which: --older-than 30d or --keep 50.")


def _remove_runs(store: Store, chosen: list[RunFolder], idle: list[RunFolder], cleaned: Cleaned, dry_run: bool) -> None:
    """Removes those of the `chosen` runs that are `idle`, have no worktree left, and hold no work of the user's."""
    verb = _verb(dry_run)
    if cleaned.removed or cleaned.kept:
        put_cleaned(cleaned, verb)
    in_use = {each.run_id for each in cleaned.kept if each.folder}
    doomed = [folder for folder in idle if folder.id not in in_use]
    if dry_run:
        gone = [folder for folder in doomed if not folder.is_live()]
    else:
        rescued = rescue_uncommitted_work(doomed)
        put_rescued(rescued)
        doomed = [folder for folder in doomed if folder.id not in rescued.faults]
        chosen = [folder for folder in chosen if folder.id not in rescued.faults]
        gone = [folder for folder in doomed if store.remove(folder)]
        store.remove_leftovers()
    put_kept_files(cleaned, {folder.id for folder in gone}, verb)
    put_containers_and_images(remove_images(store, {folder.id for folder in gone}, dry_run), verb)
    line = f"{verb} {plural(len(gone), 'run')}"
    if gone and dry_run:
        line += f": {', '.join(folder.id for folder in gone)}"
    running = len(chosen) - len(in_use) - len(gone)
    if running:
        line += f"; kept {running} still running"
    if in_use:
        line += f"; kept {len(in_use)} with a worktree"
    put_text(f"{line}.")


def put_rescued(rescued: Rescued) -> None:
    for paths, command in rescued.commands:
        put_text(f"Your uncommitted work in {some(paths)} is gone since a run was killed. To bring it back: {command}")
    for run_id, fault in rescued.faults.items():
        put_text(f"Kept run {run_id}, which may hold your uncommitted work: {one_line(fault, 500)}")


def put_kept_files(cleaned: Cleaned, removed_runs: Collection[str], verb: str) -> None:
    for folder, run_id in cleaned.kept_files.items():
        fate = f"Kept until run {run_id} is removed"
        if run_id in removed_runs:
            fate = f"{verb} with run {run_id}"
        put_text(f"{fate}, files that are on no branch: {folder}")


def put_containers_and_images(cleaned: CleanedEngines, verb: str) -> None:
    for kind, names in (("container", cleaned.containers), ("image", cleaned.images)):
        if names:
            put_text(f"{verb} {plural(len(names), kind)}: {', '.join(names)}")
    for fault in cleaned.faults:
        put_text(f"Not cleaned: {one_line(fault, 500)}")


def put_cleaned(cleaned: Cleaned, verb: str) -> None:
    stop = ":" if cleaned.removed else "."
    put_text(f"{verb} {plural(len(cleaned.removed), 'worktree')}{stop}")
    for folder in cleaned.removed:
        put_text(f"  {folder}")
    for kept in cleaned.kept:
        put_text(f"Kept from run {kept.run_id}, as {kept.reason}:")
        put_text(labelled([("worktree", kept.folder), ("branch", kept.branch)]))


def doctor() -> int:
    """Check the agent CLIs, git and the sandbox, and list open breakers. No model is called.

    It exits 1 only if bash or the folder for records is unusable. It does not check that a CLI is logged in.

    \b
    Example:
      sandrun doctor
    """

    findings = check_machine()
    put_findings(findings, SECRETS)
    put_breakers(open_breakers(home_folder()), SECRETS)
    if any(finding.is_fatal for finding in findings):
        return FAILED
    return SUCCEEDED


def put_findings(findings: list[Finding], masker: Masker) -> None:
    """This is no table, so that a command in it can be copied."""
    put_text(f"sandrun {__version__} on Python {platform.python_version()}, {platform.system()}\n")
    for each in findings:
        advice = one_line(masker.mask_text(each.advice), 500)
        put_text(f"{each.name:<10}{each.verdict:<10}{each.version:<10}{advice}".rstrip())


def put_breakers(outages: list[Outage], masker: Masker) -> None:
    for each in outages:
        what = f"{each.title}: {each.describe(time.time())}; --no-breaker passes it. It last said: {each.cause}"
        put_text(f"{'breaker':<10}{'open':<20}{one_line(masker.mask_text(what), 500)}")
