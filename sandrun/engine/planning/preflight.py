"""What is checked before any node runs and needs the providers or this machine."""

import math
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path

from sandrun.durations import format_duration
from sandrun.engine.planning.worst_case import worst_case
from sandrun.errors import Problem, UsageError
from sandrun.git.branches import why_no_branch_name
from sandrun.nodes.agent.node import provider_named
from sandrun.nodes.step import limit
from sandrun.providers.registry import BUILT_IN, CLIS, FORMATS
from sandrun.sandbox.confinement import BACKENDS
from sandrun.text import suggest
from sandrun.workflow.document import Location
from sandrun.workflow.load import LoadedWorkflow, load_workflow
from sandrun.workflow.models import AgentNode, RunNode, Workflow
from sandrun.workflow.outline import Place
from sandrun.workflow.settings import Overrides
from sandrun.workflow.slots import workflow_slots
from sandrun.workflow.templates import is_template

_SHELLS = ("sh", "bash", "zsh", "dash")


def load_checked(file: Path, flags: Overrides) -> LoadedWorkflow:
    def check_providers(loaded: LoadedWorkflow) -> None:
        workflow = loaded.workflow
        known = [*BUILT_IN, *workflow.providers]
        if flags.agent is not None and flags.agent not in known:
            raise UsageError(f"--agent: there is no provider `{flags.agent}`; {suggest(flags.agent, known)}")
        for location, message in _provider_faults(loaded, known):
            loaded.document.report(location, message)
        for location, holder in loaded.holders:
            branch = holder.worktree and holder.worktree.branch
            if branch and not is_template(branch) and (fault := why_no_branch_name(branch)):
                loaded.document.report((*location, "worktree", "branch"), fault)

    return load_workflow(file, flags, check_providers)


def _provider_faults(loaded: LoadedWorkflow, known: list[str]) -> Iterator[tuple[Location, str]]:
    workflow = loaded.workflow
    for name, declared in workflow.providers.items():
        if declared.format not in FORMATS:
            yield ("providers", name, "format"), f"unknown format; {suggest(declared.format, FORMATS)}"
    for name in workflow.limits:
        if name not in known:
            yield ("limits", name), f"there is no provider `{name}`; {suggest(name, known)}"
    usual = [each.agent for each in workflow.defaults.choices or []] or [workflow.defaults.agent or ""]
    for name in usual:
        if name and name not in known:
            yield ("defaults", "agent"), f"there is no provider `{name}`; {suggest(name, known)}"
    for place in loaded.outline.places.values():
        for node in place.agents:
            if node.agent is None:
                fix = f"add `agent:` here or under `defaults`, or pass --agent ({', '.join(known)})"
                yield place.location, f"`{place.id}` names no agent; {fix}"
            elif node.agent in known:
                yield from (((*place.location, key), message) for key, message in _unsupported(node, workflow))
            elif node.agent not in usual:
                yield (*place.location, "agent"), f"there is no provider `{node.agent}`; {suggest(node.agent, known)}"


def _unsupported(node: AgentNode, workflow: Workflow) -> Iterator[tuple[str, str]]:
    provider = provider_named(str(node.agent), workflow.providers)
    if node.session and (mode := "fork" if node.session.fork else "continue") not in provider.sessions:
        fix = "use `continue`" if provider.sessions else "put the earlier output in the prompt"
        yield "session", f"{node.agent} cannot {mode} a session; {fix}"
    if node.agent in CLIS:  # A declared provider is handed these, and `echo` stands in for any agent.
        if node.allow and node.permissions != "full" and not provider.takes_allow:
            fix = "run them in a `run` node, or use `permissions: full` in a sandbox"
            yield "allow", f"{node.agent} has no setting that allows single commands; {fix}"
        elif node.allow and node.permissions != "full":
            problems = (provider.allow_problem(each) for each in node.allow if not is_template(each))
            yield from (("allow", problem) for problem in problems if problem)
        if node.effort and not provider.efforts:
            yield "effort", f"{node.agent} has no setting for `effort`; remove it"
        elif node.effort and node.effort not in provider.efforts:
            yield "effort", f"{node.agent} has no effort `{node.effort}`; {suggest(node.effort, provider.efforts)}"
    if workflow.budget and not provider.free:
        has_tokens = bool(provider.format and provider.format.reports_tokens)
        if workflow.budget.usd is not None and not (provider.format and provider.format.reports_cost):
            fix = "use `budget.tokens`" if has_tokens else "remove the budget or use another provider"
            yield "agent", f"{node.agent} reports no cost, so `budget.usd` could not hold it; {fix}"
        elif workflow.budget.tokens is not None and not has_tokens:
            yield "agent", f"{node.agent} reports no tokens, so `budget.tokens` could not hold it; remove the budget"


def missing_programs(loaded: LoadedWorkflow, env: Mapping[str, str], is_done: Callable[[str], bool]) -> list[Problem]:
    """The programs that the run is sure to need and that are not installed."""
    missing: dict[str, Problem] = {}
    found: set[str] = set()
    for place in loaded.outline.places.values():
        node = place.node
        if isinstance(node, AgentNode):
            provider = provider_named(str(node.agent), loaded.workflow.providers)
            program, fix = provider.program, provider.install
        elif isinstance(node, RunNode) and isinstance(node.run, str):
            program, fix = "bash", "install it, or use the list form of `run`"
        else:
            continue
        if program in found or program in missing or is_done(place.id) or not is_sure_to_need(place, program):
            continue
        if shutil.which(program, path=env.get("PATH", os.defpath)):
            found.add(program)
        else:
            fault = "is not an executable file" if os.sep in program else "is not on PATH"
            missing[program] = loaded.document.problem(place.location, f"{program} {fault}; {fix}")
    return [*missing.values(), *_missing_for_isolation(loaded)]


def _missing_for_isolation(loaded: LoadedWorkflow) -> list[Problem]:
    """Needed even by a node that may be skipped: with any sandbox, sandrun's own git calls run in one."""
    wanted: dict[str, tuple[Location, str]] = {}
    for location, holder in loaded.holders:
        if holder.sandbox:
            backend = BACKENDS[holder.sandbox.type]
            wanted.setdefault(backend.program, ((*location, "sandbox"), backend.install))
        if holder.worktree:
            wanted.setdefault("git", ((*location, "worktree"), "install it"))
    return [
        loaded.document.problem(location, f"{program} is not on PATH; {fix}")
        for program, (location, fix) in wanted.items()
        if not shutil.which(program)
    ]


def is_sure_to_need(place: Place, program: str) -> bool:
    def leaves_doubt(each: Place) -> bool:
        node = each.node
        may_have_no_items = node.for_each is not None and not (isinstance(node.for_each, list) and node.for_each)
        moves_program = "PATH" in node.env or (node.cwd is not None and os.sep in program)
        return node.when is not None or each.section == "branch" or may_have_no_items or moves_program

    return not is_template(program) and not any(map(leaves_doubt, place.lineage))


def _unset_variables(loaded: LoadedWorkflow) -> Iterator[Problem]:
    """Variables that a template reads with no default, so that the run would fail when it gets there."""
    workflow = loaded.workflow
    slots = [(slot.location, slot.source, set(workflow.env)) for slot in workflow_slots(workflow)]
    for place in loaded.outline.places.values():
        declared = set(workflow.env).union(*(each.node.env for each in place.lineage))
        slots += [((*place.location, *slot.location), slot.source, declared) for slot in place.slots]
    for location, source, declared in slots:
        for read in sorted(loaded.templates.reads(source)):
            is_unset = read[0] == "env" and read[1:] and read[1] not in declared and read[1] not in os.environ
            if is_unset and read[1] != "get" and not re.search(r"default|defined|\bin env\b|\| *d\(", source):
                yield loaded.document.problem(location, f"the environment variable {read[1]} is not set")


def _risky_habits(loaded: LoadedWorkflow) -> Iterator[Problem]:
    """What is valid but probably not what its author wants."""
    for place in loaded.outline.places.values():
        node = place.node
        if isinstance(node, RunNode) and isinstance(node.run, list) and os.path.basename(node.run[0]) in _SHELLS:
            scripts = [script for flag, script in pairwise(node.run) if re.fullmatch(r"-\w*c", flag)]
            if scripts and loaded.templates.reads(scripts[0]):
                message = "the shell will read this value as code; pass it through `env`"
                yield loaded.document.problem((*place.location, "run"), message)
        for each in place.agents:
            if each.agent in loaded.workflow.providers and each.permissions == "read-only":
                message = f"only {each.agent}'s own command can enforce `read-only`; it is told in $SANDRUN_PERMISSIONS"
                yield loaded.document.problem(place.location, message)
        sandbox = place.sandbox_within(loaded.workflow)
        if isinstance(node, AgentNode) and node.agent in CLIS and sandbox and not sandbox.network:
            yield loaded.document.problem(place.location, f"with `network: false`, {node.agent} cannot reach its model")


def workflow_warnings(loaded: LoadedWorkflow, checks_timeout: bool = True) -> Iterator[Problem]:
    """What `validate`, `run` and `--dry-run` all warn of."""
    yield from _unset_variables(loaded)
    yield from _risky_habits(loaded)
    backups = {str(each.agent): place for place in loaded.outline.places.values() for each in place.agents[1:]}
    for name, place in backups.items():
        if name in CLIS and "PATH" not in loaded.workflow.env and not shutil.which(name):
            yield loaded.document.problem(
                place.location, f"{name} is not on PATH, so it cannot take over; {CLIS[name].install}"
            )
    timeout = limit(loaded.workflow.timeout)
    if checks_timeout and timeout < math.inf and worst_case(loaded).seconds > timeout:
        message = f"the nodes' own clocks allow more than the workflow's timeout of {format_duration(timeout)}"
        yield loaded.document.problem(("timeout",), f"{message}, which would cut a slow run short")
