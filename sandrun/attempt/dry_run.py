"""A dry run describes what a run would do, as far as that is known before it starts."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from sandrun.attempt.preparation import Preparation
from sandrun.durations import format_duration
from sandrun.engine.briefing import Briefer
from sandrun.engine.scope import Group, Rendering, Scope
from sandrun.errors import TemplateError, WorkflowError
from sandrun.event_values import Usage
from sandrun.masking.credentials import origin_if_url
from sandrun.nodes.agent.spec import session_of
from sandrun.nodes.leaf import AgentSetting, EarlierSession, LeafNode, PrepareContext
from sandrun.records.recorder import Recorder
from sandrun.text import as_text
from sandrun.workflow.document import Location
from sandrun.workflow.fields import YamlModel
from sandrun.workflow.graph import SECTIONS, Graph, GraphNode, in_order
from sandrun.workflow.inputs import inputs_from
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.models import BaseNode, UsesNode
from sandrun.workflow.options import Defaults, Overrides
from sandrun.workflow.templates import Renderer
from sandrun.workflow.values import Escape


@dataclass(eq=False, repr=False)
class PlannedNode:
    """One node as a dry run shows it."""

    id: str
    kind: str
    depth: int
    section: str
    needs: list[str]
    given: dict[str, Any]
    """The node's keys and what it would be given, such as its prompt and its command line. Secrets are masked."""


class _PartialRenderer(Renderer):
    """This renderer leaves a `{{ }}` as it is written where its value is not known yet."""

    def text(self, source: str, what: str, escape: Escape | None = None) -> str:
        try:
            return super().text(source, what, escape)
        except TemplateError:
            return re.sub(r"\{\{.*?\}\}", lambda tag: self._tag(tag[0], what, escape), source)

    def _tag(self, tag: str, what: str, escape: Escape | None) -> str:
        try:
            return super().text(tag, what, escape)
        except (TemplateError, ValueError):
            return tag

    def value(self, source: Any, what: str) -> Any:
        try:
            return super().value(source, what)
        except TemplateError:
            return self.text(source, what)


class _PartialRendering(Rendering):
    """Renders as a run does, but with no node's result, and without learning secrets."""

    def renderer(self, node: GraphNode, scope: Scope) -> Renderer:
        return scope.renderer(kind=_PartialRenderer)

    def own_variables(self, node: GraphNode, scope: Scope) -> dict[str, str]:
        return self.renderer(node, scope).variables(node.spec.env)


def plan_run(preparation: Preparation) -> list[PlannedNode]:
    root = preparation.loaded.graph.root
    return list(_plan_inside(preparation, root, preparation.scope, preparation.scope))


def _plan(preparation: Preparation, node: GraphNode, outer: Scope) -> Iterator[PlannedNode]:
    """Yields the node, and then the nodes inside it."""
    spec = node.spec
    variables = outer.renderer(kind=_PartialRenderer).variables(spec.env)
    scope = outer.with_env(variables)
    render = scope.renderer(kind=_PartialRenderer)
    given = _common_keys(node, outer.file.loaded, variables)
    try:
        if spec.cwd:
            scope = scope.with_cwd(spec.cwd, render)
            given["cwd"] = str(scope.workplace.cwd)
        if isinstance(spec, LeafNode):
            given |= _given_to_leaf(preparation, node, spec, scope, render)
    except TemplateError as error:
        given["error"] = error.info.message
    if isinstance(spec, UsesNode):
        arguments = render.value(spec.with_, "with")
        given["uses"] = spec.uses
        given["with"] = "\n".join(f"{name}={as_text(value)}" for name, value in arguments.items()) or None
        scope = _scope_of_used_file(preparation, node, spec, scope)
    known = {name: value for name, value in given.items() if value not in (None, {})}
    yield PlannedNode(
        id=node.id,
        kind=_kind_of(node),
        depth=_depth_of(node),
        section=node.section,
        needs=[need.id for need in node.needs],
        given=preparation.masker.mask(known),
    )
    yield from _plan_inside(preparation, node, outer, scope)


def _plan_inside(preparation: Preparation, node: GraphNode, outer: Scope, own: Scope) -> Iterator[PlannedNode]:
    """Yields the nodes inside `node`. `outer` is the scope around it, and `own` is that of its own nodes."""
    body = own.file.loaded.graph.root if node.used else node
    own = replace(own, groups=(*own.groups, Group(body, own)))
    for section in SECTIONS:
        if section == "branch":  # An error branch runs beside the node, not inside it.
            for inner in in_order(node.block(section)):
                yield from _plan(preparation, inner, outer)
            continue
        for inner in in_order(body.block(section)):
            yield from _plan(preparation, inner, own)
        if section == "finally" and node.used and node.check:  # The node's own check follows all of the used file.
            yield from _plan(preparation, node.check, own.file.caller or own)


def _kind_of(node: GraphNode) -> str:
    if node.section == "check":
        return "check"
    return " or ".join(node.providers) or node.spec.kind


def _depth_of(node: GraphNode) -> int:
    """Counts the nodes around this one. The root of a file is no node that the user has written."""
    return len([each for each in node.lineage[:-1] if each is not each.graph.root])


def _common_keys(node: GraphNode, loaded: LoadedWorkflow, variables: Mapping[str, str]) -> dict[str, Any]:
    """Describes the keys that any kind of node may have, in the order in which they are shown."""
    spec = node.spec
    return {
        "about": spec.description or node.body.spec.description,
        "when": spec.when,
        "for_each": _text_if_set(spec.for_each),
        "once_per": spec.once_per,
        "label": spec.item_label,
        "repeat": _describe_repeat(node),
        "protect": _text_if_set(spec.protect),
        "on_error": _describe_on_error(spec),
        "worktree": _describe_worktree(node, loaded),
        "sandbox": _settings_of(node.sandbox) if node.sandbox else None,
        "cwd": spec.cwd,
        "env": {name: origin_if_url(value) for name, value in variables.items()},
    }


def _text_if_set(value: Any) -> str | None:
    if value is None:
        return None
    return as_text(value)


def _describe_repeat(node: GraphNode) -> str | None:
    if node.spec.repeat is None:
        return None
    return f"at most {node.open_round_limit or node.spec.repeat.max}, until {node.loop_goal}"


def _describe_on_error(spec: BaseNode) -> str | None:
    if spec.rescue and not spec.strategy:
        return "branch, then stop"
    return spec.strategy


def _describe_worktree(node: GraphNode, loaded: LoadedWorkflow) -> str | None:
    if node.spec.worktree:
        return _settings_of(node.spec.worktree)
    if loaded.workflow.worktree and node.parent is node.graph.root:
        return f"the workflow's: {_settings_of(loaded.workflow.worktree)}"
    return None


def _settings_of(section: YamlModel) -> str:
    """Returns the keys that differ from their defaults, or `true` if none does."""
    return as_text(section.model_dump(by_alias=True, exclude_defaults=True) or True)


def _given_to_leaf(
    preparation: Preparation, node: GraphNode, spec: LeafNode, scope: Scope, render: Renderer
) -> dict[str, Any]:
    """Prepares the leaf as a run would, and returns what it is given, such as its prompt and its command line."""
    folder = preparation.folder
    loaded = scope.file.loaded
    session = session_of(node)
    rendering = _PartialRendering(Recorder(folder, preparation.attempt, preparation.masker), preparation.loaded)
    agent = AgentSetting(
        providers=loaded.workflow.providers,
        session=EarlierSession(f"SESSION-OF-{session.source}", Usage()) if session else None,
        briefing=Briefer(node, scope, rendering).briefing(spec, folder.path),
    )
    log_folder = folder.path / node.id.replace("/", ".")
    context = PrepareContext(render, scope.workplace.cwd, scope.whole_env, folder, log_folder, agent)
    given = spec.prepare(context).given
    origins = [*_origins_of_keys(node, loaded, preparation.request.overrides), *_origins_of_sections(node, loaded)]
    return {**given, "settings": "\n".join(origins) or None}


def _scope_of_used_file(preparation: Preparation, node: GraphNode, spec: UsesNode, scope: Scope) -> Scope:
    """Returns the scope inside the file that the node uses, with only the inputs that are known before the run."""
    inputs: dict[str, Any] = {}
    for name, declared in node.body.graph.workflow.inputs.items():
        with suppress(TemplateError):
            inputs |= inputs_from(spec.with_, {name: declared}, scope.renderer())
    try:
        return scope.enter_file(node, inputs, preparation.masker, _PartialRenderer)
    except TemplateError as error:
        raise WorkflowError(scope.file.loaded.document.problem((*node.location, "with"), error.info.message)) from None


def _origins_of_keys(node: GraphNode, loaded: LoadedWorkflow, flags: Overrides) -> Iterator[str]:
    """Yields a line for each of the node's settings that comes from a flag or from `defaults`."""
    if not node.spec.default_timeout:
        return  # A kind with no clock takes no defaults.
    defaults = loaded.workflow.defaults
    graph = loaded.graph
    for key in Defaults.keys():  # noqa: SIM118
        value = getattr(node.spec, key, None)
        if value in (None, []):
            continue
        default = defaults.first_agent if key == "agent" else getattr(defaults, key)
        shown = _describe_setting(key, value)
        if value == default:
            shown = graph.open_template(("defaults", key)) or shown
        if key != "timeout" and getattr(flags, key, None) is not None:
            yield f"{key} {shown}, from --{key.replace('_', '-')}"
        elif value == default and not graph.document.has((*node.location, key)):
            yield f"{key} {shown}, from {graph.place(('defaults', key))}"
        elif key == "args" and default and value != default and value[: len(default)] == default:
            yield f"args {as_text(default)}, from {graph.place(('defaults', key))}"


def _describe_setting(key: str, value: Any) -> str:
    if not key.endswith("timeout"):
        return as_text(value)
    if value == float("inf"):
        return "none"
    return format_duration(value)


def _origins_of_sections(node: GraphNode, loaded: LoadedWorkflow) -> Iterator[str]:
    """Yields a line for each section that applies to the node and comes from another file."""
    graph = loaded.graph
    top = graph.top
    sections: list[tuple[Graph, Location]] = [(graph, ("providers", name)) for name in node.providers]
    sections += [(top, ("limits", name)) for name in node.providers]
    if node.spec.calls_agent:
        sections.append((top, ("budget",)))
    if node.spec.starts_program and node.sandbox is top.workflow.sandbox:
        sections.append((top, ("sandbox",)))
    for holder, location in sections:
        if location in holder.document.borrowed:
            yield f"{'.'.join(map(str, location))}, from {holder.place(location)}"
