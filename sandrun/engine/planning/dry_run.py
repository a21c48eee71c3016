"""What a run would do, as far as that is known before it starts."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sandrun.engine.planning.preparation import Preparation
from sandrun.errors import TemplateError
from sandrun.events import Usage
from sandrun.light_dataclasses import light_dataclass
from sandrun.nodes.actions import prepare
from sandrun.nodes.agent.node import EarlierSession
from sandrun.nodes.contexts import PrepareContext
from sandrun.nodes.urls import origin_if_url
from sandrun.text import as_text
from sandrun.workflow.fields import YamlModel
from sandrun.workflow.graph import SECTIONS, GraphNode, in_order
from sandrun.workflow.models import AgentNode, GroupNode
from sandrun.workflow.templates import Renderer

if TYPE_CHECKING:
    from sandrun.workflow.jinja import Escape


@light_dataclass
class PlannedNode:
    id: str
    kind: str
    depth: int
    section: str
    needs: list[str]
    given: dict[str, Any]


class _PartialRenderer(Renderer):
    """Leaves a `{{ }}` as it is written where its value is not known yet."""

    def text(self, source: str, what: str, escape: "Escape | None" = None) -> str:
        try:
            return super().text(source, what, escape)
        except TemplateError:
            return re.sub(r"\{\{.*?\}\}", lambda tag: self._tag(tag[0], what, escape), source)

    def _tag(self, tag: str, what: str, escape: "Escape | None") -> str:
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
    blocks = preparation.loaded.graph.blocks
    nodes = [*in_order(blocks["nodes"]), *in_order(blocks["finally"])]
    return [planned for node in nodes for planned in _plan(preparation, node, preparation.env, Path.cwd())]


def _settings_of(section: YamlModel) -> str:
    return as_text(section.model_dump(by_alias=True, exclude_defaults=True) or True)


def _plan(
    preparation: Preparation, node: GraphNode, outer_env: Mapping[str, str], outer_cwd: Path
) -> Iterator[PlannedNode]:
    spec, loaded = node.spec, preparation.loaded
    sandbox = node.sandbox_within(loaded.workflow)
    worktree = spec.worktree or (None if node.parent else loaded.workflow.worktree)

    def renderer(env: Mapping[str, str]) -> Renderer:
        return _PartialRenderer(loaded.templates, preparation.names(dict(env)))

    own_env = renderer(outer_env).variables(spec.env)
    env = {**outer_env, **own_env}
    cwd = outer_cwd / renderer(env).text(spec.cwd, "cwd") if spec.cwd else outer_cwd
    given: dict[str, Any] = {
        "about": spec.description,
        "when": spec.when,
        "for_each": None if spec.for_each is None else as_text(spec.for_each),
        "repeat": spec.repeat and f"at most {spec.repeat.max}, until {spec.repeat.until or 'the completion signal'}",
        "on_error": spec.strategy or ("branch, then stop" if spec.rescue else None),
        "worktree": worktree and ("" if spec.worktree else "the workflow's: ") + _settings_of(worktree),
        "sandbox": sandbox and _settings_of(sandbox),
        "cwd": str(cwd) if spec.cwd else None,
        "env": {name: origin_if_url(value) for name, value in own_env.items()},
    }
    if not isinstance(spec, GroupNode):
        folder = preparation.folder
        context = PrepareContext(renderer(env), cwd, {**os.environ, **env}, folder.artifacts, folder.path / node.id)
        source = spec.session.source if isinstance(spec, AgentNode) and spec.session else None
        session = EarlierSession(f"SESSION-OF-{source}", Usage()) if source else None
        try:
            given |= prepare(spec, context, loaded.workflow.providers, session).given
        except TemplateError as error:
            given["error"] = error.info.message
    known = preparation.masker.mask({name: value for name, value in given.items() if value not in (None, {})})
    kind = " or ".join(str(each.agent) for each in node.agents) or spec.kind
    yield PlannedNode(node.id, kind, len(node.lineage) - 1, node.section, [need.id for need in node.needs], known)
    for section in SECTIONS:
        for inner in in_order(node.block(section)):
            yield from _plan(preparation, inner, *((outer_env, outer_cwd) if section == "branch" else (env, cwd)))
