"""What must hold between a `uses` node and the file that it runs."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandrun import limits
from sandrun.errors import Problem, TemplateError
from sandrun.text import suggest
from sandrun.workflow.checks import Problems
from sandrun.workflow.containers import containerfile_of, sandbox_holder
from sandrun.workflow.fields import YamlModel
from sandrun.workflow.graph import Graph, GraphNode
from sandrun.workflow.hosts import CERTIFICATE_VARIABLES, chooses_api_host, opens_more
from sandrun.workflow.inputs import inputs_from, settle_argument
from sandrun.workflow.models import UsesNode
from sandrun.workflow.options import Input, Overrides, SandboxSettings
from sandrun.workflow.settings_files import Layer
from sandrun.workflow.templates import Read, Renderer, is_template, strings_in


def check_use(node: GraphNode, name: str, file: Path) -> None:
    """Raises ValueError."""
    if "://" in name:
        raise ValueError(f"{name}: `uses` takes the path of a local file")
    around = [each.document.file for each in dict.fromkeys(each.graph for each in node.lineage)]
    if os.path.realpath(file) in map(os.path.realpath, around):
        raise ValueError(f"these files use each other: {' uses '.join([*around, str(file)])}")
    if len(around) > limits.FILE_DEPTH:
        raise ValueError(f"`uses` nests deeper than the limit of {limits.FILE_DEPTH} files")


def known_inputs(node: GraphNode, declared: Mapping[str, Input], outer: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs of the file that `node` uses, as far as `outer`, the inputs of its own file, settle them."""
    written, render = node.spec.templates()["with"], Renderer(node.graph.templates, {"inputs": outer})
    known: dict[str, Any] = {}
    for name, each in declared.items():
        with suppress(ValueError, TemplateError):
            if name in written and reads_only(node, name, outer):
                known |= inputs_from({name: settle_argument(written[name], each)}, {name: each}, render)
            elif name not in written and not each.required:
                known[name] = each.default
    return known


def reads_only(node: GraphNode, name: str, inputs: Collection[str]) -> bool:
    """Whether that value of its `with` reads nothing but these inputs."""
    return all(read[0] == "inputs" and read[1:] and read[1] in inputs for read in _reads(node, [name]))


def inputs_passed_to(node: GraphNode, names: Collection[str]) -> set[str]:
    """The inputs of its own file that those values of its `with` read."""
    with suppress(ValueError):  # A template that is not well formed is reported as that.
        return {read[1] for read in _reads(node, names) if read[0] == "inputs" and read[1:]}
    return set()


def _reads(node: GraphNode, names: Collection[str]) -> set[Read]:
    values = [value for name, value in node.spec.templates()["with"].items() if name in names]
    return {read for _, source in strings_in(values) for read in node.graph.templates.reads(source)}


def inherit_from_run(graph: Graph, flags: Overrides) -> None:
    """For a used file. The provider that --agent names may be one that the run's own file declares."""
    graph.workflow.free_models = [*graph.workflow.free_models, *graph.top.workflow.free_models]
    if flags.agent and (declared := graph.top.workflow.providers.get(flags.agent)):
        graph.workflow.providers = {flags.agent: declared, **graph.workflow.providers}


def drop_run_settings(layers: list[Layer], caller: GraphNode) -> list[Problem]:
    """Takes from a used file's settings what is the run's to decide. Returns a warning for a sandbox that is lost."""
    warnings = []
    is_chosen = any(each.spec.sandbox is not None for each in caller.lineage)
    for settings, document in layers:
        if settings.sandbox and not is_chosen:
            message = f"this does not hold for a used file, so `{caller.id}` runs with no sandbox; give it a `sandbox`"
            warnings.append(document.problem(("sandbox",), message))
        settings.sandbox, settings.budget, settings.limits = None, None, {}
    return warnings


def settle_arguments(node: GraphNode, spec: UsesNode, used: Graph) -> Problems:
    """Gives each value of `with` that is no template its input's type."""
    declared, written, spec.with_ = used.workflow.inputs, spec.with_, {}
    for name, value in written.items():
        if name not in declared:
            yield ("with", name), f"{used.place(('inputs',))} has no input `{name}`; {suggest(name, declared)}"
            continue
        try:
            spec.with_[name] = settle_argument(value, declared[name])
        except ValueError as error:
            yield ("with", name), f"the input `{name}` of {used.place(('inputs', name))}: {error}"
    for name, each in declared.items():
        if each.required and name not in written:
            about = f" ({each.description.strip()})" if each.description else ""
            where = ("with",) if written else ("uses",)
            yield where, f"{used.place(('inputs', name))} needs the input `{name}`{about}; give it under `with`"
    if spec.worktree and used.workflow.worktree:
        yield (
            ("worktree",),
            f"{used.place(('worktree',))} gives `{node.name}` a worktree already; remove one of the two",
        )


def used_file_problems(graph: Graph, flags: Overrides) -> Problems:
    """Each with its location in the used file."""
    for key in _unkept_keys(graph, flags):
        if graph.open_template((key,)) or graph.top.open_template((key,)):
            continue  # Checked when the file is loaded again with its inputs.
        wanted = "the same" if key == "keep_going" else "the same or a stricter one"
        fix = f"set {wanted} in {graph.top.place((key,))}, or remove it here"
        yield (key,), f"`{key}` holds for a whole run, so a used file cannot have its own; {fix}"
    assert graph.root.parent
    if not (outer := graph.root.parent.sandbox):
        return
    holder = sandbox_holder(graph.root.parent)
    place = holder.graph.place((*holder.location, "sandbox"))
    for node in (graph.root, *graph.named.values()):
        if node.spec.sandbox is not None and (
            how := _how_wider(node.spec.sandbox or None, outer) or _how_replaced(node, holder)
        ):
            fix = f"allow that there, or give `{graph.root.id}` a `sandbox` of its own"
            yield (*node.location, "sandbox"), f"this {how} the sandbox of {place}; {fix}"
        for name in node.spec.env if any(each.spec.calls_agent for each in node.walk()) else ():
            adds_host = isinstance(outer.network, list) and chooses_api_host(name)
            if added := "host" if adds_host else "mount" if name in CERTIFICATE_VARIABLES else None:
                fix = f"set it in the `env` of `{graph.root.id}` instead"
                yield (*node.location, "env", name), f"this could add a {added} to the sandbox of {place}; {fix}"


def _unkept_keys(graph: Graph, flags: Overrides) -> Iterator[str]:
    """The run-wide keys whose promise the run's own file does not keep."""
    own, run = graph.workflow, graph.top.workflow
    is_kept = {
        "budget": _is_within(run.budget, own.budget),
        "limits": all(_is_within(run.limits.get(name), each) for name, each in own.limits.items()),
        "max_parallel": flags.max_parallel is not None or run.max_parallel <= own.max_parallel,
        "max_attempts": run.max_attempts <= own.max_attempts,
        "keep_going": run.keep_going == own.keep_going,
    }
    return (key for key, kept in is_kept.items() if not kept and key in graph.document.root)


def _is_within(actual: YamlModel | None, wanted: YamlModel | None) -> bool:
    caps = [(getattr(actual, name, None), most) for name, most in vars(wanted).items()] if wanted else []
    return all(most is None or (cap is not None and cap <= most) for cap, most in caps)


def _how_replaced(inner: GraphNode, outer: GraphNode) -> str | None:
    """Nothing tells whether another back end, image or option shows less."""

    def keys_of(holder: GraphNode) -> dict[str, object]:
        sandbox = holder.spec.sandbox
        assert sandbox
        return {
            "type": sandbox.type,
            "image": sandbox.image,
            "build": containerfile_of(holder),
            "args": sandbox.args or [],
        }

    wanted = keys_of(outer)
    return next((f"would change the `{key}` of" for key, value in keys_of(inner).items() if value != wanted[key]), None)


def _how_wider(inner: SandboxSettings | None, outer: SandboxSettings) -> str | None:
    if inner is None:
        return "would step out of"
    if opens_more(inner.network, outer.network):
        return "would open the network of"
    for mount in inner.mounts:
        # A template may mean another path in this file.
        same = [each for each in outer.mounts if (each.path, each.target) == (mount.path, mount.target)]
        if is_template(f"{mount.path} {mount.target}") or not any(each.writable or not mount.writable for each in same):
            return f"would add the mount {mount.path} to"
    return None
