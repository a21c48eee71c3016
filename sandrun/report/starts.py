"""The times that one execution ran its program: each agent of a list, or each run of a check."""

from collections.abc import Iterator
from typing import NamedTuple

from sandrun.events import Usage
from sandrun.records.state import ExecutionRecord


class Run(NamedTuple):
    folder: str
    agent: str | None
    title: str
    status: str
    usage: Usage
    """Its own, without that of the agents before it."""


def runs_of(execution: ExecutionRecord) -> Iterator[Run]:
    """Nothing if it ran only once."""
    if len(execution.starts) < 2:
        return
    used = Usage()
    for number, start in enumerate(execution.starts):
        started, so_far = start.started, start.usage_so_far or used
        if started.agent:
            title = f"{started.agent}, which took over" if number else started.agent
        else:
            title = f"Again, as {started.rerun_reason or 'its check ran again'}" if number else "The first time"
        if start.finished:
            status = start.finished.status
        elif started.agent and (execution.finished or start is not execution.starts[-1]):
            status = "failed"  # Only a failure hands over to the next agent.
        else:
            status = "pending"
        yield Run(str(started.folder), started.agent, title, status, _used_since(used, so_far))
        used = so_far


def _used_since(before: Usage, now: Usage) -> Usage:
    usd = round(now.known_usd - before.known_usd, 9)
    return Usage(
        input_tokens=now.input_tokens - before.input_tokens,
        output_tokens=now.output_tokens - before.output_tokens,
        usd=usd if usd or now.usd is not None else None,
        at_least=now.at_least,
        notional_usd=now.notional_usd - before.notional_usd,
        unreported_calls=now.unreported_calls - before.unreported_calls,
    )
