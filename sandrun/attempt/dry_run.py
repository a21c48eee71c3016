"""A dry run describes what a run would do, as far as that is known before it starts."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from sandrun.attempt.preparation import Preparation
from sandrun.durations import format_duration
from sandrun.engine.briefing import Briefer
from sandrun.engine.scope import Group, Scope
from sandrun.engine.used_files import enter_file
from sandrun.errors import TemplateError, WorkflowError
from sandrun.events import Usage
from sandrun.masking.credentials import origin_if_url
from sandrun.nodes.agent.spec import session_of
from sandrun.nodes.contexts import EarlierSession, PrepareContext
from sandrun.nodes.leaf import LeafNode
from sandrun.text import as_text
from sandrun.workflow.document import Location
from sandrun.workflow.fields import YamlModel
from sandrun.workflow.graph import SECTIONS, GraphNode, in_order
from sandrun.workflow.inputs import inputs_from
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.models import UsesNode
from sandrun.workflow.options import Defaults, Input, Overrides
from sandrun.workflow.templates import Renderer
from sandrun.workflow.values import Escape


@dataclass(eq=False)
class PlannedNode:
    id: str
    kind: str
    depth: int
    section: str
    needs: list[str]
    given: dict[str, Any]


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


def plan_run(preparation: Preparation) -> list[PlannedNode]:
    return list(_plan_inside(preparation, preparation.loaded.graph.root, preparation.scope, preparation.scope))


def _plan_inside(preparation: Preparation, node: GraphNode, outer: Scope, own: Scope) -> Iterator[PlannedNode]:
    body = own.file.loaded.graph.root if node.used else node
    own = replace(own, groups=(*own.groups, Group(body, own)))
    for section in SECTIONS:
        holder = node if section == "branch" else body
        for inner in in_order(holder.block(section)):
            yield from _plan(preparation, inner, outer if section == "branch" else own)
        if section == "finally" and node.used and node.check:
            yield from _plan(preparation, node.check, own.file.caller or own)


def _renderer(node: GraphNode, scope: Scope) -> Renderer:
    return scope.renderer(kind=_PartialRenderer)


def _own_scope(node: GraphNode, scope: Scope) -> Scope:
    scope = scope.with_env(_renderer(node, scope).variables(node.spec.env))
    return scope.with_cwd(node.spec.cwd, _renderer(node, scope)) if node.spec.cwd else scope


def _known_inputs(spec: UsesNode, declared: Mapping[str, Input], render: Renderer) -> dict[str, Any]:
    inputs: dict[str, Any] = {}
    for name, each in declared.items():
        with suppress(TemplateError):
            inputs |= inputs_from(spec.with_, {name: each}, render)
    return inputs


def _settings_of(section: YamlModel) -> str:
    return as_text(section.model_dump(by_alias=True, exclude_defaults=True) or True)


def _plan(preparation: Preparation, node: GraphNode, outer: Scope) -> Iterator[PlannedNode]:
    spec = node.spec
    loaded = outer.file.loaded
    folder = preparation.folder
    depth = sum(each is not each.graph.root for each in node.lineage) - 1
    worktree = spec.worktree or (loaded.workflow.worktree if node.parent is node.graph.root else None)
    own_env = outer.renderer(kind=_PartialRenderer).variables(spec.env)
    scope = outer.with_env(own_env)
    render = scope.renderer(kind=_PartialRenderer)
    rounds = spec.repeat and (node.open_round_limit or spec.repeat.max)
    given: dict[str, Any] = {
        "about": spec.description or node.body.spec.description,
        "when": spec.when,
        "for_each": None if spec.for_each is None else as_text(spec.for_each),
        "once_per": spec.once_per,
        "label": spec.item_label,
        "repeat": spec.repeat and f"at most {rounds}, until {node.loop_goal}",
        "protect": None if spec.protect is None else as_text(spec.protect),
        "on_error": spec.strategy or ("branch, then stop" if spec.rescue else None),
        "worktree": worktree and ("" if spec.worktree else "the workflow's: ") + _settings_of(worktree),
        "sandbox": node.sandbox and _settings_of(node.sandbox),
        "cwd": spec.cwd,
        "env": {name: origin_if_url(value) for name, value in own_env.items()},
    }
    try:
        if spec.cwd:
            scope = scope.with_cwd(spec.cwd, render)
            given["cwd"] = str(scope.cwd)
        if isinstance(spec, LeafNode):
            named = session_of(node)
            session = EarlierSession(f"SESSION-OF-{named.source}", Usage()) if named else None
            logs = folder.path / node.id.replace("/", ".")
            providers = loaded.workflow.providers
            context = PrepareContext(render, scope.cwd, scope.whole_env, folder.artifacts, logs, providers, session)
            briefing = Briefer(node, scope, _own_scope, _renderer).briefing(spec, folder.path)
            given |= spec.prepare(replace(context, sessions=folder.sessions, briefing=briefing)).given
            given["settings"] = "\n".join(origins(node, loaded, preparation.request.overrides)) or None
    except TemplateError as error:
        given["error"] = error.info.message
    if isinstance(spec, UsesNode):
        inputs = _known_inputs(spec, node.body.graph.workflow.inputs, scope.renderer())
        shown = render.value(spec.with_, "with")
        given |= {"uses": spec.uses, "with": "\n".join(f"{name}={as_text(shown[name])}" for name in shown) or None}
        try:
            scope = enter_file(node, scope, inputs, preparation.masker, _PartialRenderer)
        except TemplateError as error:
            raise WorkflowError(loaded.document.problem((*node.location, "with"), error.info.message)) from None
    known = preparation.masker.mask({name: value for name, value in given.items() if value not in (None, {})})
    kind = "check" if node.section == "check" else " or ".join(node.providers) or spec.kind
    yield PlannedNode(node.id, kind, depth, node.section, [need.id for need in node.needs], known)
    yield from _plan_inside(preparation, node, outer, scope)


def origins(node: GraphNode, loaded: LoadedWorkflow, flags: Overrides) -> Iterator[str]:
    """Yields a line for each of the node's settings that comes from a flag, from defaults or from another file."""
    spec = node.spec
    workflow = loaded.workflow
    graph = loaded.graph
    top = graph.top
    keys = Defaults.keys() if spec.default_timeout else ()
    for key in keys:
        value = getattr(spec, key, None)
        if value in (None, []):
            continue
        usual = workflow.defaults.first_agent if key == "agent" else getattr(workflow.defaults, key)
        written = graph.open_template(("defaults", key))
        if value == usual and written:
            shown = written
        elif key.endswith("timeout"):
            shown = "none" if value == float("inf") else format_duration(value)
        else:
            shown = as_text(value)
        if key != "timeout" and getattr(flags, key, None) is not None:
            yield f"{key} {shown}, from --{key.replace('_', '-')}"
        elif value == usual and not graph.document.has((*node.location, key)):
            yield f"{key} {shown}, from {graph.place(('defaults', key))}"
        elif key == "args" and usual and value != usual and value[: len(usual)] == usual:
            yield f"args {as_text(usual)}, from {graph.place(('defaults', key))}"
    locations: list[Location] = [(key, name) for key in ("providers", "limits") for name in node.providers]
    if spec.calls_agent:
        locations.append(("budget",))
    if spec.starts_program and node.sandbox is top.workflow.sandbox:
        locations.append(("sandbox",))
    for location in locations:
        holder = graph if location[0] == "providers" else top
        if location in holder.document.borrowed:
            yield f"{'.'.join(map(str, location))}, from {holder.place(location)}"
