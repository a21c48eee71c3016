"""What a run would do, as far as that is known before it starts."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sandrun.engine.planning.preparation import Preparation
from sandrun.errors import TemplateError
from sandrun.events import Usage
from sandrun.frozen import frozen
from sandrun.nodes.actions import prepare
from sandrun.nodes.agent.node import EarlierSession
from sandrun.nodes.step import Setting
from sandrun.nodes.urls import shown
from sandrun.text import as_text
from sandrun.workflow.fields import Section
from sandrun.workflow.models import AgentNode, GroupNode
from sandrun.workflow.outline import SECTIONS, Place, in_order
from sandrun.workflow.templates import Renderer

if TYPE_CHECKING:
    from sandrun.workflow.jinja import Escape


@frozen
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
    blocks = preparation.loaded.outline.blocks
    places = [*in_order(blocks["nodes"]), *in_order(blocks["finally"])]
    return [planned for place in places for planned in _plan(preparation, place, preparation.env, Path.cwd())]


def _settings_of(section: Section) -> str:
    return as_text(section.model_dump(by_alias=True, exclude_defaults=True) or True)


def _plan(
    preparation: Preparation, place: Place, outer_env: Mapping[str, str], outer_cwd: Path
) -> Iterator[PlannedNode]:
    node, loaded = place.node, preparation.loaded
    sandbox = place.sandbox_within(loaded.workflow)
    worktree = node.worktree or (None if place.parent else loaded.workflow.worktree)

    def renderer(env: Mapping[str, str]) -> Renderer:
        return _PartialRenderer(loaded.templates, preparation.names(dict(env)))

    own_env = renderer(outer_env).variables(node.env)
    env = {**outer_env, **own_env}
    cwd = outer_cwd / renderer(env).text(node.cwd, "cwd") if node.cwd else outer_cwd
    given: dict[str, Any] = {
        "about": node.description,
        "when": node.when,
        "for_each": None if node.for_each is None else as_text(node.for_each),
        "repeat": node.repeat and f"at most {node.repeat.max}, until {node.repeat.until or 'the completion signal'}",
        "on_error": node.strategy or ("branch, then stop" if node.rescue else None),
        "worktree": worktree and ("" if node.worktree else "the workflow's: ") + _settings_of(worktree),
        "sandbox": sandbox and _settings_of(sandbox),
        "cwd": str(cwd) if node.cwd else None,
        "env": {name: shown(value) for name, value in own_env.items()},
    }
    if not isinstance(node, GroupNode):
        folder = preparation.folder
        setting = Setting(renderer(env), cwd, {**os.environ, **env}, folder.artifacts, folder.path / place.id)
        source = node.session.source if isinstance(node, AgentNode) and node.session else None
        session = EarlierSession(f"SESSION-OF-{source}", Usage()) if source else None
        try:
            given |= prepare(node, setting, loaded.workflow.providers, session).given
        except TemplateError as error:
            given["error"] = error.info.message
    known = preparation.masker.mask({name: value for name, value in given.items() if value not in (None, {})})
    kind = " or ".join(str(each.agent) for each in place.agents) or node.kind
    yield PlannedNode(place.id, kind, len(place.lineage) - 1, place.section, [need.id for need in place.needs], known)
    for section in SECTIONS:
        for inner in in_order(place.block(section)):
            yield from _plan(preparation, inner, *((outer_env, outer_cwd) if section == "branch" else (env, cwd)))
