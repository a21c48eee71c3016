"""What must hold between a `uses` node and the file that it runs."""

from collections.abc import Iterator

from sandrun.text import suggest
from sandrun.workflow.checks import Problems
from sandrun.workflow.fields import YamlModel
from sandrun.workflow.graph import Graph, GraphNode
from sandrun.workflow.inputs import settle_argument
from sandrun.workflow.models import UsesNode
from sandrun.workflow.options import Overrides, SandboxSettings
from sandrun.workflow.templates import is_template


def inherit_from_run(graph: Graph, flags: Overrides) -> None:
    """For a used file. The provider that --agent names may be one that the run's own file declares."""
    if flags.agent and (declared := graph.top.workflow.providers.get(flags.agent)):
        graph.workflow.providers = {flags.agent: declared, **graph.workflow.providers}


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
        wanted = "the same" if key == "keep_going" else "the same or a stricter one"
        fix = f"set {wanted} in {graph.top.place((key,))}, or remove it here"
        yield (key,), f"`{key}` holds for a whole run, so a used file cannot have its own; {fix}"
    assert graph.root.parent
    if not (outer := graph.root.parent.sandbox):
        return
    holder = next(each for each in reversed(graph.root.lineage) if each.spec.sandbox is outer)
    place = holder.graph.place((*holder.location, "sandbox"))
    for node in (graph.root, *graph.named.values()):
        if node.spec.sandbox is not None and (how := _how_wider(node.spec.sandbox or None, outer)):
            fix = f"allow that there, or give `{graph.root.id}` a `sandbox` of its own"
            yield (*node.location, "sandbox"), f"this {how} the sandbox of {place}; {fix}"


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
    return (key for key, kept in is_kept.items() if key in graph.document.root and not kept)


def _is_within(actual: YamlModel | None, wanted: YamlModel | None) -> bool:
    caps = [(getattr(actual, name, None), most) for name, most in vars(wanted).items()] if wanted else []
    return all(most is None or (cap is not None and cap <= most) for cap, most in caps)


def _how_wider(inner: SandboxSettings | None, outer: SandboxSettings) -> str | None:
    if inner is None:
        return "would step out of"
    if inner.network and inner.network != outer.network and outer.network is not True:
        return "would open the network of"
    for mount in inner.mounts:
        # A template may mean another path in this file.
        same = [each for each in outer.mounts if each.path == mount.path and not is_template(mount.path)]
        if not any(each.writable or not mount.writable for each in same):
            return f"would add the mount {mount.path} to"
    return None
