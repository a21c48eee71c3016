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
from sandrun.nodes.registry import KINDS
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

_ALLOWS_FOR_UNSET = r"default|defined|\bin env\b|\| *d\("


def load_checked(
    file: Path, flags: Overrides, *, is_to_run: bool = True, inline: dict[str, Any] | None = None
) -> LoadedWorkflow:
    """Loads and checks a workflow, or raises WorkflowError with every problem found.

    With `is_to_run` false, the file is only to be looked at, so its providers, branch names and images' build files
    are not checked. `inline` takes the place of the file's content.
    """
    return load_workflow(file, flags, KINDS, lambda loaded: _check(loaded, flags, is_to_run), inline)


def _check(loaded: LoadedWorkflow, flags: Overrides, is_to_run: bool) -> None:
    problems: list[tuple[Location, str]] = []
    for node, spec in leaves_among(loaded.graph.named.values()):
        problems += [((*node.location, *key), message) for key, message in spec.problems()]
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
    """Yields a problem for each sandbox whose `build` file is missing."""
    for node in (loaded.graph.root, *loaded.graph.named.values()):
        spec = container_declared_by(node)
        if spec and spec.build and not os.path.isfile(spec.build):
            yield (*node.location, "sandbox", "build"), f"there is no file {spec.build}"


def missing_programs(loaded: LoadedWorkflow, env: Mapping[str, str], done: Collection[str] = ()) -> list[Problem]:
    """Returns a problem for each of the programs that the run is sure to need and that are not installed.

    `done` has the ids of the nodes that an earlier attempt finished, whose programs are not looked for.
    """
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
    """Raises WorkflowError if a `with` that reads only the run's inputs gives a used file a value that it rejects."""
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
    for each in node.lineage[1:]:
        items = each.spec.for_each
        has_items = items is None or (isinstance(items, list) and len(items) > 0)
        if each.spec.when is not None or each.section == "branch" or not has_items:
            return False
    return True


def is_sure_to_need(node: GraphNode, program: str) -> bool:
    """Tells whether the node will run, and will look for the program where the run's own environment finds it."""
    for each in node.lineage[1:]:
        if "PATH" in each.spec.env or (each.spec.cwd is not None and os.sep in program):
            return False
    return not is_template(program) and _is_sure_to_run(node)


def _unset_variables(loaded: LoadedWorkflow, env: Mapping[str, str]) -> Problems:
    """Yields the unset variables that a template reads with no default, as the run would fail there."""
    for node in loaded.graph.root.walk():
        for field in node.template_fields:
            for read in sorted(loaded.templates.reads(field.source)):
                if read[0] != "env" or len(read) < 2 or read[1] == "get":
                    continue
                name = read[1]
                is_set = name in env or any(name in each.spec.env for each in node.lineage)
                if not is_set and not re.search(_ALLOWS_FOR_UNSET, field.source):
                    yield (*node.location, *field.location), f"the environment variable {name} is not set"


def workflow_warnings(loaded: LoadedWorkflow, env: Mapping[str, str], checks_timeout: bool = True) -> list[Problem]:
    """Returns what `validate`, `run` and `--dry-run` all warn of."""
    warnings: list[Problem] = []
    for file in loaded.walk():
        found = [*_unset_variables(file, env), *_leaf_warnings(file), *_missing_backups(file, env)]
        if checks_timeout or file is not loaded:  # `--timeout` replaces only the top file's.
            found += _timeout_warnings(file)
        warnings += file.warnings
        warnings += [file.document.problem(location, message) for location, message in found]
    return list(dict.fromkeys(warnings))


def _leaf_warnings(loaded: LoadedWorkflow) -> Problems:
    caller = loaded.graph.root.parent
    has_no_network = caller and caller.sandbox and not caller.sandbox.network
    for node, spec in leaves_among(loaded.graph.named.values()):
        for key, message in spec.warnings(node, loaded):
            yield (*node.location, *key), message
        if has_no_network and spec.kind == "http":
            yield node.location, "sandrun sends this request itself, so the sandbox around it does not stop it"


def _missing_backups(loaded: LoadedWorkflow, env: Mapping[str, str]) -> Problems:
    """Yields each CLI that comes later in an `agent` list and is not installed."""
    if "PATH" in loaded.workflow.env:
        return
    backups: dict[str, GraphNode] = {}
    for node in loaded.graph.named.values():
        if not container_around(node):
            backups |= dict.fromkeys(node.providers[1:], node)
    for name, node in backups.items():
        if name in CLIS and not shutil.which(name, path=env.get("PATH")):
            yield node.location, f"{name} is not on PATH, so it cannot take over; {CLIS[name].install}"


def _timeout_warnings(loaded: LoadedWorkflow) -> Problems:
    timeout = limit(loaded.graph.root.spec.timeout)
    if math.isinf(timeout) or loaded.open_inputs:
        return
    from sandrun.attempt.worst_case import worst_case  # Only a workflow with a `timeout` loads this.

    if worst_case(loaded).seconds > timeout:
        message = f"the nodes' own clocks allow more than the workflow's timeout of {format_duration(timeout)}"
        yield ("timeout",), f"{message}, which would cut a slow run short"


async def unsupported_clis(
    loaded: LoadedWorkflow, cwd: Path, env: Mapping[str, str], done: Collection[str], spawner: Spawner
) -> list[Problem]:
    """Returns a problem for each agent CLI of a version that sandrun will not run."""
    problems: dict[str, Problem] = {}
    for node in loaded.graph.nodes.values():
        name = node.spec.provider or ""
        if name in node.graph.workflow.providers or name in problems:
            continue
        if container_around(node):
            continue  # The node asks the image.
        provider = CLIS.get(name)
        if provider and provider.for_version and node.id not in done and is_sure_to_need(node, name):
            try:
                # A sandboxed node's CLI is never started outside its sandbox.
                await as_installed(provider, cwd, env, None if node.sandbox else spawner)
            except UnsupportedVersion as error:
                problems[name] = node.graph.document.problem(node.location, str(error))
    return [*problems.values()]
