"""Tells from the workflow file alone what each node is, what it reads, and whether it acts.

A node's definition is the data whose digest shows that it was edited. It leaves out the keys that do not shape the
work, so that a longer timeout or another model does not repeat a paid call.

An act is a node whose effect lies outside the machine, so a resume must not repeat it unasked.
"""

import re
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from typing import Any

from pydantic import BaseModel

from sandrun.errors import ResumeError
from sandrun.masking import is_rotatable
from sandrun.providers.registry import ECHO
from sandrun.text import some
from sandrun.workflow.document import as_data
from sandrun.workflow.fields import YamlModel
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.template_fields import TemplateField
from sandrun.workflow.templates import Read

# These steer whether and for how long a node runs. A result that it has already given holds without them.
_STEERING = {
    *("needs", "when", "for_each", "max_parallel", "on_error", "repeat", "always_run", "idempotent", "description"),
    *("timeout", "idle_timeout", "completion_timeout", "stall_timeout", "worktree", "sandbox", "choices"),
    "max_tool_repeats",
}
# These say who does the work and how, and not what the work is.
WORKER_KEYS = {"agent", "choices", "model", "effort", "args", "permissions", "allow", "on_denied"}
# Blocks have digests of their own, and a label is only shown.
_LEFT_OUT = {"nodes", "finally_", "branch", "check", "protect", "item_label", "once_per"}
# A key at its default is left out of a digest, so that a new key does not make old records look edited. These were
# in the first records' digests, and so must stay. Never add to them.
_SPELLED_OUT = {
    *("on_error", "env", "always_run", "args", "completion_signal", "after", "on_max", "files", "format"),
    *("method", "headers", "query", "copy_", "merge", "writable", "type", "network", "mounts"),
}
_VARIABLE_IN_A_SCRIPT = r"(?:\$\{?[#!]?|\bprintenv +|\bprocess\.env\.|\b(?:environ(?:\.get)?|getenv)[\[(]\\?[\"'])(\w+)"


class Definitions:
    """Answers questions about the nodes of all of a run's files, and caches the answers.

    Where a method takes `in_full`, true asks for all of a node, and false only for what shapes one execution's work.
    """

    def __init__(self, loaded: LoadedWorkflow) -> None:
        self._loaded = loaded
        self.template_reads = cache(self._template_reads)
        self.outside_reads = cache(self._outside_reads)
        self.nodes_read = cache(self._nodes_read)
        self.has_always_run = cache(self._has_always_run)
        self.has_check = cache(self._has_check)

    def as_data(self, node: GraphNode, in_full: bool, inner_digest: Callable[[GraphNode], str]) -> list[Any]:
        """Returns the node's definition. Each node inside it appears only as its `inner_digest`."""
        spec = node.spec
        if node is node.graph.root:
            # Any edit to a used file has it gone through again, and each of its nodes then decides for itself.
            return [as_data(node.graph.document.root), [inner_digest(each) for each in inside(node, in_full)]]
        inner = [(each.id, each.section, inner_digest(each)) for each in inside(node, in_full)]
        left_out = _LEFT_OUT | self._keys_of_the_worker(node)
        return [spec_as_data(spec, left_out if in_full else left_out | _STEERING), self._worker(node), inner]

    def _keys_of_the_worker(self, node: GraphNode) -> set[str]:
        return WORKER_KEYS if node.spec.calls_agent else set()

    def _worker(self, node: GraphNode) -> Any:
        """Returns what the definition says of who does the work: only whether it is `echo`, which does none.

        One real agent's work is as good as another's.
        """
        return ECHO if node.spec.provider == ECHO else None

    def _providers_that_count(self, node: GraphNode) -> list[str]:
        """Returns the providers whose commands' reads are dependencies of the node. Only format 1 has any."""
        return []

    def _fields(self, node: GraphNode, in_full: bool) -> list[TemplateField]:
        left_out = {"label", "once_per", *self._keys_of_the_worker(node)}
        fields = (field for field in node.template_fields if field.location[0] not in left_out)
        return [field for field in fields if in_full or field.stage in ("work", "output")]

    def _reads(self, node: GraphNode, fields: Iterable[TemplateField], providers: Iterable[str] = ()) -> set[Read]:
        sources = [field.source for field in fields]
        for name in providers:
            declared = node.graph.workflow.providers.get(name)
            if declared:
                sources += declared.command
        return {read for source in sources for read in node.graph.templates.reads(source)}

    def _template_reads(self, node: GraphNode, in_full: bool) -> set[Read]:
        """Returns what the node's templates read, and those of the nodes inside it."""
        inner = (self.template_reads(each, True) for each in inside(node, in_full))
        return self._reads(node, self._fields(node, in_full), node.providers).union(*inner)

    def _outside_reads(self, node: GraphNode, in_full: bool) -> list[Read]:
        """Returns what the node reads from outside itself: values, nodes' fields and its scripts' variables."""
        fields = self._fields(node, in_full)
        reads = self._reads(
            node, (field for field in fields if not _sets_a_login(field)), self._providers_that_count(node)
        )
        script = node.spec.script
        if script and ("$" in script or "env" in script):
            names = re.findall(_VARIABLE_IN_A_SCRIPT, script)
            reads.update(("env", name) for name in names if name not in node.spec.env)
        for inner in inside(node, in_full):
            for read in self.outside_reads(inner, True):
                if read[0] != "env" or read[-1] not in node.spec.env:
                    reads.add(read)
        if node is node.graph.root:  # Its nodes, items and inputs are its own.
            reads = {read for read in reads if read[0] in ("env", "run")}
        own = {each.name for each in node.walk() if each.graph is node.graph}
        outside = set()
        for read in reads:
            if read[0] != "nodes":
                outside.add(read[:2])
            elif read[1] not in own:
                outside.add(read[:3])
        return sorted(outside)

    def _nodes_read(self, node: GraphNode) -> frozenset[str]:
        return frozenset(self._ids_in(node, self._reads(node, node.template_fields, node.providers)))

    def _has_always_run(self, node: GraphNode) -> bool:
        return any(each.spec.always_run for each in node.walk())

    def _has_check(self, node: GraphNode) -> bool:
        return any(each.check or each.id in self.implied_checks for each in node.walk())

    @cached_property
    def implied_checks(self) -> set[str]:
        """Returns the commands that count as checks: those after the last editor in an unchecked, merging worktree."""
        found: set[str] = set()
        for holder in self._loaded.graph.root.walk():
            if holder.spec.worktree and holder.spec.worktree.merge and not any(each.check for each in holder.walk()):
                found.update(each.id for each in _commands_after_the_agents(holder))
        return found

    @cached_property
    def list_sources(self) -> set[str]:
        """Returns the nodes that the list of a `for_each` is made from, directly or not."""
        found: list[str] = []
        for node in self._loaded.graph.nodes.values():
            lists = (field for field in node.template_fields if field.location[0] == "for_each")
            found += self._ids_in(node, self._reads(node, lists))
        return self._with_sources(found)

    @cached_property
    def loop_judges(self) -> set[str]:
        """Returns the nodes that an `until` reads."""
        found: set[str] = set()
        for node in self._loaded.graph.nodes.values():
            conditions = (field for field in node.template_fields if field.stage == "until")
            found.update(self._ids_in(node, self._reads(node, conditions)))
        return found

    @cached_property
    def loop_witnesses(self) -> set[str]:
        """Returns the nodes that an `until` reads, directly or through a used file's output or a `value` node."""
        return self._with_sources(list(self.loop_judges))

    @cached_property
    def condition_sources(self) -> set[str]:
        """Returns the nodes that a `when` or an `until` reads, directly or through nodes that pass a value on."""
        nodes = self._loaded.graph.nodes
        found: list[str] = []
        for node in nodes.values():
            conditions = (field for field in node.template_fields if field.location[-1] in ("when", "until"))
            reads = self._reads(node, conditions)
            earlier = {("nodes", read[2]) for read in reads if read[:2] == ("iteration", "previous") and read[2:]}
            found += self._ids_in(node, reads | earlier)
        return self._with_sources(found)

    def _with_sources(self, found: list[str]) -> set[str]:
        """Returns these nodes and all whose values they pass on. The list grows as it is walked."""
        seen = set()
        for node_id in found:
            if node_id in seen:
                continue
            seen.add(node_id)
            node = self._loaded.graph.nodes[node_id]
            if not (node.spec.calls_agent or node.spec.kind == "ask"):
                found += self.nodes_read(node)
            if node.used:
                found += self.nodes_read(node.body)
            if not node.body.spec.output_templates():
                found += [last.id for last in node.body.block("nodes")[-1:]]
            found += [last.id for last in node.block("branch")[-1:]]
        return seen

    def _ids_in(self, reader: GraphNode, reads: set[Read]) -> list[str]:
        """Returns the nodes that the reads lead to. In a used file, they may lead there through its inputs."""
        ids = [reader.graph.prefix + read[1] for read in reads if read[0] == "nodes"]
        names = {read[1] for read in reads if read[0] == "inputs" and read[1:]}
        caller = reader.graph.root.parent
        if names and caller:
            passed = (f for f in caller.template_fields if f.location[0] == "with" and f.location[1] in names)
            ids += self._ids_in(caller, self._reads(caller, passed))
        return ids


def _commands_after_the_agents(holder: GraphNode) -> list[GraphNode]:
    within = [each for each in holder.walk() if each is not holder and holder.encloses(each)]
    agents = [each for each in within if each.spec.is_editing_agent]

    def is_in_its_main_line(node: GraphNode) -> bool:
        between = node.lineage[len(holder.lineage) :]
        return all(each.section == "nodes" and not each.spec.worktree for each in between)

    return [
        node
        for node in within
        if node.spec.script is not None and is_in_its_main_line(node) and not is_act(node)
        if any(map(node.follows, agents))
        and not any(agent.follows(node) for agent in agents if is_in_its_main_line(agent))
    ]


def inside(node: GraphNode, in_full: bool) -> list[GraphNode]:
    """Returns the node's children. Its check and its error branch are included only if `in_full` is true."""
    nodes: list[GraphNode] = []
    for section, block in node.blocks.items():
        if in_full or section not in ("check", "branch"):
            nodes += block
    return nodes


def _sets_a_login(field: TemplateField) -> bool:
    return field.location[0] == "env" and is_rotatable(str(field.location[1]))


def spec_as_data(value: Any, left_out: set[str]) -> Any:
    """Returns a spec as plain data, without the keys in `left_out` or, except for `_SPELLED_OUT`, at a default."""
    if isinstance(value, list):
        return [spec_as_data(item, set()) for item in value]
    if not isinstance(value, BaseModel):
        return value
    nulls = {name for name in value.model_fields_set if name.rstrip("_") in YamlModel.kept_null}
    defaults = _defaults(type(value))
    return {
        name: spec_as_data(item, left_out)
        for name, item in sorted(vars(value).items())
        if name not in left_out and (name in nulls or item not in (None, defaults.get(name)))
    }


@cache
def _defaults(model: type[BaseModel]) -> dict[str, Any]:
    fields = ((name, field) for name, field in model.model_fields.items() if name not in _SPELLED_OUT)
    return {name: field.get_default(call_default_factory=True) for name, field in fields if not field.is_required()}


# Acts

_QUOTED_OR_COMMENT = r"""(?P<quoted>\\.|"(?:\\.|[^"\\])*+"|'[^']*+')|(?<!\S)#.*"""
_OPTIONS = r"(?:\s+-\S+(?:\s+[^-\s]\S*)?)*"
_PUBLISHING = "|".join(
    rf"(?:{programs}){_OPTIONS}\s+(?:{rest})(?![\w-])"
    for programs, rest in (
        ("git", r"push|send-email|(?:lfs|subtree)\s+push"),
        ("gh|glab", r"\S+\s+(?:create|comment|note|merge|close|reopen|edit|review|ready|upload|delete)|workflow\s+run"),
        ("gh|glab", r"api\s(?!.*graphql)(?:.*\s)?(?:-[fF]|--field|--raw-field|--input)"),
        ("npm|pnpm|yarn|bun|cargo|poetry|uv|pdm|hatch|flit|dotnet nuget|gradle|gradlew", "publish"),
        ("twine", "upload"),
        ("docker|podman|helm|gem|nuget", r"(?:image\s+)?push"),
        ("mvn|mvnw|fly|flyctl|netlify|firebase|wrangler|vercel|serverless", "deploy"),
        ("kubectl|terraform|tofu", "apply"),
    )
)
_WRITING_METHOD = r"(?:-X|--request|--method)[\s=]*['\"]?(?i:post|put|patch|delete)"
_POSTING = (
    rf"(?:curl|wget|gh\s+api)\s(?:.*\s)?{_WRITING_METHOD}|wget\s(?:.*\s)?--post-(?:data|file)"
    r"|curl\s(?!(?:.*\s)?(?:-G|--get)\b)(?:.*\s)?(?:-[sSfLkiv]*[dFT]|--(?:data|json|form|upload-file))"
    r"|https?\s+(?:POST|PUT|PATCH|DELETE)\b|sendmail\b|mailx?\s+-s"
)


def is_act(node: GraphNode) -> bool:
    """Tells whether the node is not idempotent. A command that does not say is judged by its script."""
    script = node.spec.script
    if script and node.says_idempotent is None:
        return plainly_acts(script)
    return not node.spec.idempotent


def plainly_acts(script: str) -> bool:
    """Tells whether the script has a command that is known to post, push or publish."""
    return _has_command(script, f"{_PUBLISHING}|{_POSTING}")


def pushes_its_branch(script: str) -> bool:
    """Tells whether the script has a plain `git push`, in its own repository and not of tags or a deletion."""
    return _has_command(script, r"git\s+push(?![\w-])(?!.*(?:--tags|--delete))")


def _has_command(script: str, pattern: str) -> bool:
    joined_lines = script.replace("\\\n", " ")
    without_comments = re.sub(_QUOTED_OR_COMMENT, lambda found: found["quoted"] or "", joined_lines)
    commands = re.split(r"[\n;|]|&&", without_comments)
    return any(
        re.search(rf"(?<![\w.-])(?:{pattern})", command[:2000])
        for command in commands
        if "--dry-run" not in command and not re.match(r"\s*(?:echo|printf|grep)\s[^`(]*$", command)
    )


def second_act_refusal(paths: list[str], afresh: str) -> ResumeError:
    """Returns the refusal to repeat the acts at `paths`. `afresh` is the advice on how to start a new run instead."""
    return ResumeError(
        f"another attempt would repeat {some(paths)}, which may have acted already and is not idempotent; "
        f"check what it did, then pass --force to repeat it (or give it `idempotent: true`), or {afresh}"
    )


def always_runs(node: GraphNode) -> bool:
    """Tells whether the node, or one around it, has `always_run`."""
    return any(each.spec.always_run for each in node.lineage)


def is_in_error_branch(node: GraphNode) -> bool:
    return any(each.section == "branch" for each in node.lineage)


def must_act_once(node: GraphNode) -> bool:
    return not (node.spec.idempotent or always_runs(node))


def acts_once_in_a_run(node: GraphNode) -> bool:
    """Tells whether the node must not act twice, however often the run ends."""
    return must_act_once(node) and not is_reaction(node)


def is_reaction(node: GraphNode) -> bool:
    """Tells whether the node is in `finally` or a `then: stop` branch.

    Such a node runs after each ending, so only a second run for the same ending is a repeat.
    """
    return any(each.section == "finally" or _is_in_stop_branch(each) for each in node.lineage)


def _is_in_stop_branch(node: GraphNode) -> bool:
    return node.section == "branch" and node.parent is not None and node.parent.spec.strategy is None
