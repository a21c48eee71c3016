"""What `--dry-run` and `validate` print."""

import math

from sandrun.durations import format_duration
from sandrun.engine.planning.dry_run import PlannedNode
from sandrun.engine.planning.worst_case import WorstCase
from sandrun.report.inert import one_line
from sandrun.report.show_node import given_rows
from sandrun.report.terminal import put_text
from sandrun.report.words import labelled


def put_plan(description: str | None, plan: list[PlannedNode]) -> None:
    if description:
        put_text(f"{description.strip()}\n")
    for number, node in enumerate(plan, 1):
        indent = "    " * node.depth
        section = {"finally": ", in finally", "branch": ", in the error branch"}.get(node.section, "")
        order = f", after {', '.join(node.needs)}" if node.needs else ""
        put_text(f"{indent}{number}. {node.id} ({node.kind}{section}{order})")
        if node.given:
            put_text(labelled(given_rows(node.given), f"{indent}   "))


def put_resume_plan(executions: list[dict[str, str]]) -> None:
    width = max((len(each["node"]) for each in executions), default=0)
    for each in executions:
        put_text(f"{each['action']:<12} {each['node']:<{width}}  {one_line(each['reason'])}")


def describe_worst_case(worst: WorstCase) -> str:
    total = worst.seconds + worst.cleanup_seconds
    if math.isinf(total):
        return "its clocks set no limit, as a node has `timeout: none`"
    lists = f", counting one item for {', '.join(worst.open_lists)}" if worst.open_lists else ""
    return f"its clocks allow {format_duration(total)} at worst{lists}"
