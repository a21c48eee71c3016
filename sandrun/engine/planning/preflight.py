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
from sandrun.nodes.contexts import limit
from sandrun.providers.registry import BUILT_IN, CLIS, FORMATS
from sandrun.sandbox.confinement import BACKENDS
from sandrun.text import suggest
from sandrun.workflow.document import Location
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.load import LoadedWorkflow, load_workflow
from sandrun.workflow.models import AgentNode, RunNode, Workflow
from sandrun.workflow.settings import Overrides
from sandrun.workflow.template_fields import workflow_fields
from sandrun.workflow.templates import is_template

_SHELLS = ("sh", "bash", "zsh", "dash")


def load_checked(file: Path, flags: Overrides) -> LoadedWorkflow:
    def check_providers(loaded: LoadedWorkflow) -> None:
        workflow = loaded.workflow
        known = [*BUILT_IN, *workflow.providers]
        if flags.agent is not None and flags.agent not in known:
            raise UsageError(f"--agent: there is no provider `{flags.agent}`; {suggest(flags.agent, known)}")
        for location, message in _provider_problems(loaded, known):
            loaded.document.report(location, message)
        for location, holder in loaded.holders:
            branch = holder.worktree and holder.worktree.branch
            if branch and not is_template(branch) and (fault := why_no_branch_name(branch)):
                loaded.document.report((*location, "worktree", "branch"), fault)

    return load_workflow(file, flags, check_providers)


def _provider_problems(loaded: LoadedWorkflow, known: list[str]) -> Iterator[tuple[Location, str]]:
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
    for node in loaded.graph.nodes.values():
        for spec in node.agents:
            if spec.agent is None:
                fix = f"add `agent:` here or under `defaults`, or pass --agent ({', '.join(known)})"
                yield node.location, f"`{node.id}` names no agent; {fix}"
            elif spec.agent in known:
                yield from (((*node.location, key), message) for key, message in _unsupported(spec, workflow))
            elif spec.agent not in usual:
                yield (*node.location, "agent"), f"there is no provider `{spec.agent}`; {suggest(spec.agent, known)}"


def _unsupported(spec: AgentNode, workflow: Workflow) -> Iterator[tuple[str, str]]:
    provider = provider_named(str(spec.agent), workflow.providers)
    if spec.session and (mode := "fork" if spec.session.fork else "continue") not in provider.sessions:
        fix = "use `continue`" if provider.sessions else "put the earlier output in the prompt"
        yield "session", f"{spec.agent} cannot {mode} a session; {fix}"
    if spec.agent in CLIS:  # A declared provider is handed these, and `echo` stands in for any agent.
        if spec.allow and spec.permissions != "full" and not provider.takes_allow:
            fix = "run them in a `run` node, or use `permissions: full` in a sandbox"
            yield "allow", f"{spec.agent} has no setting that allows single commands; {fix}"
        elif spec.allow and spec.permissions != "full":
            problems = (provider.allow_problem(each) for each in spec.allow if not is_template(each))
            yield from (("allow", problem) for problem in problems if problem)
        if spec.effort and not provider.efforts:
            yield "effort", f"{spec.agent} has no setting for `effort`; remove it"
        elif spec.effort and spec.effort not in provider.efforts:
            yield "effort", f"{spec.agent} has no effort `{spec.effort}`; {suggest(spec.effort, provider.efforts)}"
    if workflow.budget and not provider.free:
        has_tokens = bool(provider.format and provider.format.reports_tokens)
        if workflow.budget.usd is not None and not (provider.format and provider.format.reports_cost):
            fix = "use `budget.tokens`" if has_tokens else "remove the budget or use another provider"
            yield "agent", f"{spec.agent} reports no cost, so `budget.usd` could not hold it; {fix}"
        elif workflow.budget.tokens is not None and not has_tokens:
            yield "agent", f"{spec.agent} reports no tokens, so `budget.tokens` could not hold it; remove the budget"


def missing_programs(loaded: LoadedWorkflow, env: Mapping[str, str], is_done: Callable[[str], bool]) -> list[Problem]:
    """The programs that the run is sure to need and that are not installed."""
    missing: dict[str, Problem] = {}
    found: set[str] = set()
    for node in loaded.graph.nodes.values():
        spec = node.spec
        if isinstance(spec, AgentNode):
            provider = provider_named(str(spec.agent), loaded.workflow.providers)
            program, fix = provider.program, provider.install
        elif isinstance(spec, RunNode) and isinstance(spec.run, str):
            program, fix = "bash", "install it, or use the list form of `run`"
        else:
            continue
        if program in found or program in missing or is_done(node.id) or not is_sure_to_need(node, program):
            continue
        if shutil.which(program, path=env.get("PATH", os.defpath)):
            found.add(program)
        else:
            fault = "is not an executable file" if os.sep in program else "is not on PATH"
            missing[program] = loaded.document.problem(node.location, f"{program} {fault}; {fix}")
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


def is_sure_to_need(node: GraphNode, program: str) -> bool:
    def leaves_doubt(each: GraphNode) -> bool:
        spec = each.spec
        may_have_no_items = spec.for_each is not None and not (isinstance(spec.for_each, list) and spec.for_each)
        moves_program = "PATH" in spec.env or (spec.cwd is not None and os.sep in program)
        return spec.when is not None or each.section == "branch" or may_have_no_items or moves_program

    return not is_template(program) and not any(map(leaves_doubt, node.lineage))


def _unset_variables(loaded: LoadedWorkflow) -> Iterator[Problem]:
    """Variables that a template reads with no default, so that the run would fail when it gets there."""
    workflow = loaded.workflow
    fields = [(field.location, field.source, set(workflow.env)) for field in workflow_fields(workflow)]
    for node in loaded.graph.nodes.values():
        declared = set(workflow.env).union(*(each.spec.env for each in node.lineage))
        fields += [((*node.location, *field.location), field.source, declared) for field in node.template_fields]
    for location, source, declared in fields:
        for read in sorted(loaded.templates.reads(source)):
            is_unset = read[0] == "env" and read[1:] and read[1] not in declared and read[1] not in os.environ
            if is_unset and read[1] != "get" and not re.search(r"default|defined|\bin env\b|\| *d\(", source):
                yield loaded.document.problem(location, f"the environment variable {read[1]} is not set")


def _risky_habits(loaded: LoadedWorkflow) -> Iterator[Problem]:
    """What is valid but probably not what its author wants."""
    for node in loaded.graph.nodes.values():
        spec = node.spec
        if isinstance(spec, RunNode) and isinstance(spec.run, list) and os.path.basename(spec.run[0]) in _SHELLS:
            scripts = [script for flag, script in pairwise(spec.run) if re.fullmatch(r"-\w*c", flag)]
            if scripts and loaded.templates.reads(scripts[0]):
                message = "the shell will read this value as code; pass it through `env`"
                yield loaded.document.problem((*node.location, "run"), message)
        for each in node.agents:
            if each.agent in loaded.workflow.providers and each.permissions == "read-only":
                message = f"only {each.agent}'s own command can enforce `read-only`; it is told in $SANDRUN_PERMISSIONS"
                yield loaded.document.problem(node.location, message)
        sandbox = node.sandbox_within(loaded.workflow)
        if isinstance(spec, AgentNode) and spec.agent in CLIS and sandbox and not sandbox.network:
            yield loaded.document.problem(node.location, f"with `network: false`, {spec.agent} cannot reach its model")


def workflow_warnings(loaded: LoadedWorkflow, checks_timeout: bool = True) -> Iterator[Problem]:
    """What `validate`, `run` and `--dry-run` all warn of."""
    yield from _unset_variables(loaded)
    yield from _risky_habits(loaded)
    backups = {str(each.agent): node for node in loaded.graph.nodes.values() for each in node.agents[1:]}
    for name, node in backups.items():
        if name in CLIS and "PATH" not in loaded.workflow.env and not shutil.which(name):
            yield loaded.document.problem(
                node.location, f"{name} is not on PATH, so it cannot take over; {CLIS[name].install}"
            )
    timeout = limit(loaded.workflow.timeout)
    if checks_timeout and timeout < math.inf and worst_case(loaded).seconds > timeout:
        message = f"the nodes' own clocks allow more than the workflow's timeout of {format_duration(timeout)}"
        yield loaded.document.problem(("timeout",), f"{message}, which would cut a slow run short")
