"""What must hold between a `uses` node and the file that it runs.

The node's `with` must fit the file's inputs. The file cannot set what holds for a whole run, such as the budget, and
cannot widen the sandbox that it is run in.
"""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandrun import limits
from sandrun.errors import Problem, TemplateError
from sandrun.text import suggest
from sandrun.workflow.checks import Problems
from sandrun.workflow.fields import YamlModel
from sandrun.workflow.graph import Graph, GraphNode, containerfile_of, sandbox_holder
from sandrun.workflow.hosts import CERTIFICATE_VARIABLES, chooses_api_host, opens_more
from sandrun.workflow.inputs import convert_argument, described, inputs_from
from sandrun.workflow.models import UsesNode
from sandrun.workflow.options import Input, Overrides, SandboxSettings
from sandrun.workflow.settings import Layer
from sandrun.workflow.templates import Read, Renderer, is_template, strings_in


def check_use(node: GraphNode, name: str, file: Path) -> None:
    """Raises ValueError if `node` may not use the `file` that it calls `name`."""
    if "://" in name:
        raise ValueError(f"{name}: `uses` takes the path of a local file")
    around = [each.document.file for each in dict.fromkeys(each.graph for each in node.lineage)]
    if os.path.realpath(file) in map(os.path.realpath, around):
        raise ValueError(f"these files use each other: {' uses '.join([*around, str(file)])}")
    if len(around) > limits.FILE_DEPTH:
        raise ValueError(f"`uses` nests deeper than the limit of {limits.FILE_DEPTH} files")


def known_inputs(node: GraphNode, declared: Mapping[str, Input], outer: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those inputs of the file that `node` uses which follow from `outer`, the inputs of its own file."""
    written = node.spec.templates()["with"]
    render = Renderer(node.graph.templates, {"inputs": outer})
    known: dict[str, Any] = {}
    for name, each in declared.items():
        with suppress(ValueError, TemplateError):
            if name in written and reads_only(node, name, outer):
                known |= inputs_from({name: convert_argument(written[name], each)}, {name: each}, render)
            elif name not in written and not each.required:
                known[name] = each.default
    return known


def reads_only(node: GraphNode, name: str, inputs: Collection[str]) -> bool:
    """Tells whether the value `name` of the node's `with` reads nothing but these inputs."""
    return all(_is_an_input(read) and read[1] in inputs for read in _reads(node, [name]))


def inputs_passed_to(node: GraphNode, names: Collection[str]) -> set[str]:
    """Returns the inputs of the node's own file that its `with` passes on to the used file's inputs `names`."""
    with suppress(ValueError):  # A template that is not well formed is reported as that.
        return {read[1] for read in _reads(node, names) if _is_an_input(read)}
    return set()


def _reads(node: GraphNode, names: Collection[str]) -> set[Read]:
    values = [value for name, value in node.spec.templates()["with"].items() if name in names]
    reads: set[Read] = set()
    for _, source in strings_in(values):
        reads |= node.graph.templates.reads(source)
    return reads


def _is_an_input(read: Read) -> bool:
    return read[0] == "inputs" and len(read) > 1


def inherit_from_run(graph: Graph, flags: Overrides) -> None:
    """Gives a used file the run's free models, and the provider that --agent names if the run's file declares it."""
    graph.workflow.free_models = [*graph.workflow.free_models, *graph.top.workflow.free_models]
    declared = graph.top.workflow.providers
    if flags.agent and flags.agent in declared:
        graph.workflow.providers = {flags.agent: declared[flags.agent], **graph.workflow.providers}


def drop_run_settings(layers: list[Layer], caller: GraphNode) -> list[Problem]:
    """Takes from a used file's settings what is the run's to decide. Returns a warning for a sandbox that is lost."""
    warnings = []
    is_chosen = any(each.spec.sandbox is not None for each in caller.lineage)
    for settings, document in layers:
        if settings.sandbox and not is_chosen:
            message = f"this does not hold for a used file, so `{caller.id}` runs with no sandbox; give it a `sandbox`"
            warnings.append(document.problem(("sandbox",), message))
        settings.sandbox = None
        settings.budget = None
        settings.limits = {}
    return warnings


def convert_arguments(node: GraphNode, spec: UsesNode, used: Graph) -> Problems:
    """Gives each value of `with` that is no template its input's type."""
    declared = used.workflow.inputs
    written = spec.with_
    spec.with_ = {}
    for name, value in written.items():
        if name not in declared:
            yield ("with", name), f"{used.place(('inputs',))} has no input `{name}`; {suggest(name, declared)}"
            continue
        try:
            spec.with_[name] = convert_argument(value, declared[name])
        except ValueError as error:
            yield ("with", name), f"the input `{name}` of {used.place(('inputs', name))}: {error}"
    for name, each in declared.items():
        if each.required and name not in written:
            where = ("with",) if written else ("uses",)
            place = used.place(("inputs", name))
            yield where, f"{place} needs the input `{name}`{described(each)}; give it under `with`"
    if spec.worktree and used.workflow.worktree:
        place = used.place(("worktree",))
        yield ("worktree",), f"{place} gives `{node.name}` a worktree already; remove one of the two"


def used_file_problems(graph: Graph, flags: Overrides) -> Problems:
    """Yields what a used file asks for and cannot have, each with its location in that file."""
    for key in _unkept_keys(graph, flags):
        if graph.open_template((key,)) or graph.top.open_template((key,)):
            continue  # It is checked when the file is loaded again with its inputs.
        wanted = "the same" if key == "keep_going" else "the same or a stricter one"
        fix = f"set {wanted} in {graph.top.place((key,))}, or remove it here"
        yield (key,), f"`{key}` holds for a whole run, so a used file cannot have its own; {fix}"
    yield from _sandbox_problems(graph)


def _unkept_keys(graph: Graph, flags: Overrides) -> list[str]:
    """Returns the run-wide keys, such as `budget`, in which a used file is stricter than the run's own file."""
    own = graph.workflow
    run = graph.top.workflow
    is_kept = {
        "budget": _is_as_strict(run.budget, own.budget),
        "limits": all(_is_as_strict(run.limits.get(name), each) for name, each in own.limits.items()),
        "max_parallel": flags.max_parallel is not None or run.max_parallel <= own.max_parallel,
        "max_attempts": run.max_attempts <= own.max_attempts,
        "keep_going": run.keep_going == own.keep_going,
    }
    return [key for key, kept in is_kept.items() if not kept and key in graph.document.root]


def _is_as_strict(actual: YamlModel | None, wanted: YamlModel | None) -> bool:
    if wanted is None:
        return True
    for name, wanted_cap in vars(wanted).items():
        actual_cap = getattr(actual, name, None)
        if wanted_cap is not None and (actual_cap is None or actual_cap > wanted_cap):
            return False
    return True


def _sandbox_problems(graph: Graph) -> Problems:
    """A used file may narrow the sandbox that it is run in, but neither widen nor replace it."""
    caller = graph.root.parent
    assert caller
    outer = caller.sandbox
    if outer is None:
        return
    holder = sandbox_holder(caller)
    place = holder.graph.place((*holder.location, "sandbox"))
    for node in (graph.root, *graph.named.values()):
        if node.spec.sandbox is not None:
            how = _how_wider(node.spec.sandbox or None, outer) or _how_replaced(node, holder)
            if how:
                fix = f"allow that there, or give `{graph.root.id}` a `sandbox` of its own"
                yield (*node.location, "sandbox"), f"this {how} the sandbox of {place}; {fix}"
        for name in node.spec.env:
            added = _added_by_variable(name, outer)
            if added and node.has_agent:
                fix = f"set it in the `env` of `{graph.root.id}` instead"
                yield (*node.location, "env", name), f"this could add a {added} to the sandbox of {place}; {fix}"


def _added_by_variable(name: str, sandbox: SandboxSettings) -> str | None:
    """Names what an agent's sandbox gains if this variable is set."""
    if isinstance(sandbox.network, list) and chooses_api_host(name):
        return "host"
    if name in CERTIFICATE_VARIABLES:
        return "mount"
    return None


def _how_wider(inner: SandboxSettings | None, outer: SandboxSettings) -> str | None:
    if inner is None:
        return "would step out of"
    if opens_more(inner.network, outer.network):
        return "would open the network of"
    for mount in inner.mounts:
        same = [each for each in outer.mounts if (each.path, each.target) == (mount.path, mount.target)]
        is_allowed = any(each.writable or not mount.writable for each in same)
        # A template may mean another path in this file.
        if is_template(f"{mount.path} {mount.target}") or not is_allowed:
            return f"would add the mount {mount.path} to"
    return None


def _how_replaced(inner: GraphNode, outer: GraphNode) -> str | None:
    """Any change counts, as nothing tells whether another back end, image or option shows less."""
    wanted = _backend_keys(outer)
    for key, value in _backend_keys(inner).items():
        if value != wanted[key]:
            return f"would change the `{key}` of"
    return None


def _backend_keys(holder: GraphNode) -> dict[str, object]:
    sandbox = holder.spec.sandbox
    assert sandbox
    return {"type": sandbox.type, "image": sandbox.image, "build": containerfile_of(holder), "args": sandbox.args or []}
