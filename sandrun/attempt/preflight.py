"""These checks are made before any node runs. Unlike the loader's, they need the providers or this machine."""

import math
import os
import re
import shutil
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from sandrun.durations import format_duration
from sandrun.errors import Problem, TemplateError, WorkflowError
from sandrun.git.branches import why_no_branch_name
from sandrun.nodes.agent.cli_version import UnsupportedVersion, as_installed
from sandrun.nodes.agent.spec import provider_problems, session_problems
from sandrun.nodes.leaf import LeafNode, limit
from sandrun.nodes.registry import KINDS_BY_KEY
from sandrun.process.spawn import Spawner
from sandrun.providers.registry import CLIS
from sandrun.workflow.checks import Problems
from sandrun.workflow.document import Document, Location
from sandrun.workflow.graph import GraphNode, container_around, container_declared_by
from sandrun.workflow.inputs import inputs_from
from sandrun.workflow.load import LoadedWorkflow, load_workflow
from sandrun.workflow.options import Overrides
from sandrun.workflow.templates import Renderer, is_template
from sandrun.workflow.uses import reads_only


def load_checked(
    file: Path, flags: Overrides, *, is_to_run: bool = True, inline: dict[str, Any] | None = None
) -> LoadedWorkflow:
    """Raises WorkflowError with every problem found. A file that is only looked at need not name its providers."""
    return load_workflow(file, flags, KINDS_BY_KEY, lambda loaded: _check(loaded, flags, is_to_run), inline)


def _check(loaded: LoadedWorkflow, flags: Overrides, is_to_run: bool) -> None:
    leaves = leaves_among(loaded.graph.named.values())
    problems = [((*node.location, *key), message) for node, spec in leaves for key, message in spec.problems()]
    problems += session_problems(loaded.graph)
    if is_to_run:
        problems += [*provider_problems(loaded, flags), *_branch_problems(loaded), *_build_problems(loaded)]
    for location, message in problems:
        loaded.document.report(location, message)


def leaves_among(nodes: Iterable[GraphNode]) -> list[tuple[GraphNode, LeafNode]]:
    return [(node, node.spec) for node in nodes if isinstance(node.spec, LeafNode)]


def _branch_problems(loaded: LoadedWorkflow) -> Problems:
    for node in (loaded.graph.root, *loaded.graph.named.values()):
        for key in ("branch", "merge"):
            name = getattr(node.spec.worktree, key, None)
            if not (name and isinstance(name, str)) or is_template(name):
                continue
            reason = why_no_branch_name(name)
            if reason:
                yield (*node.location, "worktree", key), reason


def _build_problems(loaded: LoadedWorkflow) -> Problems:
    for node in (loaded.graph.root, *loaded.graph.named.values()):
        spec = container_declared_by(node)
        if spec and spec.build and not os.path.isfile(spec.build):
            yield (*node.location, "sandbox", "build"), f"there is no file {spec.build}"


def missing_programs(loaded: LoadedWorkflow, env: Mapping[str, str], done: Collection[str] = ()) -> list[Problem]:
    """Returns a problem for each of the programs that the run is sure to need and that are not installed."""
    missing: dict[str, Problem] = {}
    found: set[str] = set()
    for node, spec in leaves_among(loaded.graph.nodes.values()):
        needed = spec.needed_program(node.graph.workflow)
        if needed is None or container_around(node):
            continue
        program, fix = needed
        if program in found or program in missing or node.id in done or not is_sure_to_need(node, program):
            continue
        if shutil.which(program, path=env.get("PATH", os.defpath)):
            found.add(program)
        else:
            why = "is not an executable file" if os.sep in program else "is not on PATH"
            missing[program] = node.graph.document.problem(node.location, f"{program} {why}; {fix}")
    return [*missing.values(), *_missing_for_isolation(loaded)]


def _missing_for_isolation(loaded: LoadedWorkflow) -> list[Problem]:
    """Returns a problem for each missing program that sandboxes or worktrees need.

    Even a node that may be skipped counts, since with any sandbox, sandrun's own git calls run in one.
    """
    wanted: dict[str, tuple[Document, Location, str]] = {}
    for node in loaded.graph.root.walk():
        document = node.graph.document
        location = node.location
        holder = node.spec
        if holder.sandbox:
            from sandrun.sandbox.backends import program_for  # Only a workflow with a sandbox loads this.

            program, install = program_for(holder.sandbox.type)
            wanted.setdefault(program, (document, (*location, "sandbox"), install))
        if holder.worktree:
            wanted.setdefault("git", (document, (*location, "worktree"), "install it"))
    return [
        document.problem(location, f"{program} is not on PATH; {fix}")
        for program, (document, location, fix) in wanted.items()
        if not shutil.which(program)
    ]


def check_arguments(loaded: LoadedWorkflow, inputs: Mapping[str, Any]) -> None:
    """Raises WorkflowError if `with` is sure to hand one of the run's inputs on as a value that does not suit."""
    render = Renderer(loaded.templates, {"inputs": inputs})
    for name, used in loaded.used.items():
        node = loaded.graph.named[name]
        known: dict[str, Any] = {}
        arguments = node.spec.templates()["with"]
        if not _is_sure_to_run(node):
            continue
        for key, declared in used.workflow.inputs.items():
            try:
                if reads_only(node, key, inputs):
                    known |= inputs_from(arguments, {key: declared}, render)
            except TemplateError as error:
                message = f"{error.info.message}, for {used.graph.place(('inputs', key))}"
                raise WorkflowError(loaded.document.problem((*node.location, "with", key), message)) from None
        check_arguments(used, known)


def _is_sure_to_run(node: GraphNode) -> bool:
    def leaves_doubt(each: GraphNode) -> bool:
        spec = each.spec
        may_have_no_items = spec.for_each is not None and not (isinstance(spec.for_each, list) and spec.for_each)
        return spec.when is not None or each.section == "branch" or may_have_no_items

    return not any(map(leaves_doubt, node.lineage[1:]))


def is_sure_to_need(node: GraphNode, program: str) -> bool:
    def moves_program(each: GraphNode) -> bool:
        return "PATH" in each.spec.env or (each.spec.cwd is not None and os.sep in program)

    return not is_template(program) and _is_sure_to_run(node) and not any(map(moves_program, node.lineage[1:]))


def _unset_variables(loaded: LoadedWorkflow, env: Mapping[str, str]) -> Problems:
    """Yields the unset variables that a template reads with no default, as the run would fail there."""
    for node in loaded.graph.root.walk():
        for field in node.template_fields:
            names = [read[1] for read in sorted(loaded.templates.reads(field.source)) if read[0] == "env" and read[1:]]
            for name in names:
                is_set = name == "get" or name in env or any(name in each.spec.env for each in node.lineage)
                if not is_set and not re.search(r"default|defined|\bin env\b|\| *d\(", field.source):
                    yield (*node.location, *field.location), f"the environment variable {name} is not set"


def workflow_warnings(loaded: LoadedWorkflow, env: Mapping[str, str], checks_timeout: bool = True) -> list[Problem]:
    """Returns what `validate`, `run` and `--dry-run` all warn of."""
    found = (_file_warnings(each, env, checks_timeout or each is not loaded) for each in loaded.walk())
    return list(dict.fromkeys(warning for warnings in found for warning in warnings))


def _file_warnings(loaded: LoadedWorkflow, env: Mapping[str, str], checks_timeout: bool) -> list[Problem]:
    found = list(_unset_variables(loaded, env))
    caller = loaded.graph.root.parent
    is_cut_off = caller and caller.sandbox and not caller.sandbox.network
    for node, spec in leaves_among(loaded.graph.named.values()):
        found += [((*node.location, *key), message) for key, message in spec.warnings(node, loaded)]
        if is_cut_off and spec.kind == "http":
            found.append(
                (node.location, "sandrun sends this request itself, so the sandbox around it does not stop it")
            )
    backups = {
        name: node for node in loaded.graph.named.values() for name in node.providers[1:] if not container_around(node)
    }
    for name, node in backups.items():
        if name in CLIS and "PATH" not in loaded.workflow.env and not shutil.which(name, path=env.get("PATH")):
            found.append((node.location, f"{name} is not on PATH, so it cannot take over; {CLIS[name].install}"))
    timeout = limit(loaded.graph.root.spec.timeout)
    if checks_timeout and not loaded.open_inputs and _may_outlast(loaded, timeout):
        message = f"the nodes' own clocks allow more than the workflow's timeout of {format_duration(timeout)}"
        found.append((("timeout",), f"{message}, which would cut a slow run short"))
    return [*loaded.warnings, *(loaded.document.problem(*each) for each in found)]


def _may_outlast(loaded: LoadedWorkflow, timeout: float) -> bool:
    if math.isinf(timeout):
        return False
    from sandrun.attempt.worst_case import worst_case  # Only a workflow with a `timeout` loads this.

    return worst_case(loaded).seconds > timeout


async def unsupported_clis(
    loaded: LoadedWorkflow, cwd: Path, env: Mapping[str, str], done: Collection[str], spawner: Spawner
) -> list[Problem]:
    """Returns a problem for each agent CLI of a version that sandrun will not run."""
    problems: dict[str, Problem] = {}
    for node in loaded.graph.nodes.values():
        name = node.spec.provider or ""
        provider = None if name in node.graph.workflow.providers or name in problems else CLIS.get(name)
        if container_around(node):
            continue  # The node asks the image.
        if provider and provider.for_version and node.id not in done and is_sure_to_need(node, name):
            try:
                # A sandboxed node's CLI is never started outside its sandbox.
                await as_installed(provider, cwd, env, None if node.sandbox else spawner)
            except UnsupportedVersion as error:
                problems[name] = node.graph.document.problem(node.location, str(error))
    return [*problems.values()]
