"""What `clean` did with the worktrees, containers and images."""

from collections.abc import Collection

from sandrun.maintenance.clean import Cleaned
from sandrun.maintenance.containers import CleanedEngines
from sandrun.report.inert import one_line
from sandrun.report.terminal import put_text
from sandrun.report.words import labelled
from sandrun.text import plural


def put_kept_files(cleaned: Cleaned, removed_runs: Collection[str], verb: str) -> None:
    for folder, run_id in cleaned.kept_files.items():
        fate = f"{verb} with run {run_id}" if run_id in removed_runs else f"Kept until run {run_id} is removed"
        put_text(f"{fate}, files that are on no branch: {folder}")


def put_engines(cleaned: CleanedEngines, verb: str) -> None:
    for kind, names in (("container", cleaned.containers), ("image", cleaned.images)):
        if names:
            put_text(f"{verb} {plural(len(names), kind)}: {', '.join(names)}")
    for fault in cleaned.faults:
        put_text(f"Not cleaned: {one_line(fault, 500)}")


def put_cleaned(cleaned: Cleaned, verb: str) -> None:
    put_text(f"{verb} {plural(len(cleaned.removed), 'worktree')}{':' if cleaned.removed else '.'}")
    for folder in cleaned.removed:
        put_text(f"  {folder}")
    for kept in cleaned.kept:
        put_text(f"Kept from run {kept.run_id}, as {kept.reason}:")
        put_text(labelled([("worktree", kept.folder), ("branch", kept.branch)]))
