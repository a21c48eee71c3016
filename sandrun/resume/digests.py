"""Digests of values, by which two attempts tell whether they have the same one."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from sandrun.engine.results import NO_OUTPUT, Result, error_view
from sandrun.engine.scope import FileScope, Scope
from sandrun.errors import RecordError
from sandrun.execution_id import Item
from sandrun.masking import Masker, MissingSecret, is_rotatable, slow_hash
from sandrun.records.recorder import Recorder
from sandrun.resume.definitions import Definitions
from sandrun.text import digest, to_bytes
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.templates import Read

# A CI job that is run again gets these folders and files under other names.
_RUNNER_PATHS = (
    *(f"GITHUB_{name}" for name in ("OUTPUT", "ENV", "PATH", "STEP_SUMMARY", "STATE", "EVENT_PATH", "WORKSPACE")),
    *("RUNNER_TEMP", "RUNNER_WORKSPACE", "RUNNER_TOOL_CACHE", "CI_PROJECT_DIR", "CI_BUILDS_DIR", "WORKSPACE_TMP"),
    *("BUILDKITE_BUILD_CHECKOUT_PATH", "CIRCLE_WORKING_DIRECTORY", "AGENT_TEMPDIRECTORY", "BUILD_SOURCESDIRECTORY"),
)
# The shell or sandrun sets these for each command, or they name a passing place.
_PASSING = {"_", "PWD", "OLDPWD", "SHLVL", "TMPDIR", "SSH_AUTH_SOCK", "SANDRUN_ARTIFACTS", *_RUNNER_PATHS}


@cache
def counts_by_value(variable: str) -> bool:
    """False for a password, token or API key, so that rotating one repeats nothing, and for a passing path."""
    return not (variable in _PASSING or is_rotatable(variable))


def path_roles(checkout: str, store: str, env: Mapping[str, str]) -> dict[str, str]:
    runner = {env[name]: name for name in _RUNNER_PATHS if env.get(name, "").startswith("/")}
    return {path.rstrip("/"): role for path, role in {**runner, store: "store", checkout: "checkout"}.items()}


def path_pattern(paths: Iterable[bytes]) -> re.Pattern[bytes]:
    """Finds these absolute paths in text or in JSON, but not as a part of another path or name.

    The slash comes before the look behind, so that the search can skip from one slash to the next.
    """
    longest_first = b"|".join(re.escape(path[1:]) for path in sorted(paths, key=len, reverse=True))
    return re.compile(rb"/(?:(?<=\\n/)|(?<![\w./-]/))(?:%s)(?![\w.-])" % longest_first)


class ValueDigests:
    """A value counts by its real content, secret or not, but for two things.

    A known path counts by its role. A secret goes in through scrypt, so that a stored digest is no cheap test of a
    guess at it; or not at all, if it is named as a password, token or API key.
    """

    def __init__(self, masker: Masker, salt: str, roles: Mapping[str, str]) -> None:
        self._masker, self._salt = masker, to_bytes(salt)
        self._roles = {json.dumps(path)[1:-1].encode(): f"<{role}>".encode() for path, role in roles.items() if path}

    def of(self, value: Any) -> str:
        return self.of_masked([json.dumps(self._masker.mask(value))])

    def of_masked(self, json_chunks: Iterable[str]) -> str:
        """Raises MissingSecret."""
        secrets: dict[bytes, int] = {}

        def stand_in(label: str, secret: bytes) -> bytes:
            is_login = is_rotatable(label.rpartition(".")[2])
            return b"<login>" if is_login else b"<secret %d>" % secrets.setdefault(secret, len(secrets))

        summed = hashlib.sha256()
        for chunk in json_chunks:
            summed.update(self._with_roles(self._masker.rewrite_masks(to_bytes(chunk), stand_in)))
        if secrets:
            summed.update(slow_hash(b"\0".join(secrets), self._salt))
        return summed.hexdigest()

    def _with_roles(self, text: bytes) -> bytes:
        if not any(path in text for path in self._roles):
            return text
        return path_pattern(self._roles).sub(lambda path: self._roles[path[0]], text)


_LENGTH = 16
_CHANGED = {
    "definition": "its definition has changed",
    "needs": "something before it ran again",
    "cwd": "its folder has changed",
    "passed_cwd": "its folder has changed",
    "index": "its item has moved in the list",
    "attempt": "it reads the attempt's number",
    "environment": "it reads the whole environment, which has changed",
    "output": "a secret in its output has changed",
}
_CALLED = {
    "inputs": "the input {}",
    "passed": "the input {}",
    "env": "the variable {}",
    "passed_env": "the variable {}",
    "image": "the image of `{}`",
}


def is_from_a_node(dependency: str) -> bool:
    """Whether it is another node's value: one that is read directly, or passed on in an input, `env` or `cwd`."""
    return dependency.partition(".")[0] in ("nodes", "passed", "passed_env", "passed_cwd", "item")


def why_rerun(then: Mapping[str, str], now: Mapping[str, str], *, heeds_nodes: bool = True) -> str | None:
    """Compares what an execution was given with what it would be now. `heeds_nodes` includes other nodes' values."""
    differing = [name for name in {**now, **then} if then.get(name) != now.get(name)]
    for name in sorted(differing, key=lambda name: name == "needs"):
        if heeds_nodes or not is_from_a_node(name):
            sort, _, rest = name.partition(".")
            what = _CALLED[sort].format(rest) if sort in _CALLED else f"`{name}`"
            return _CHANGED.get(name, f"{what} has changed")
    return None


def _is_known_by_a_key(scope: Scope) -> bool:
    """Whether the nearest item is a backlog's. Any other is known by its value, which then cannot change."""
    items = [step for step in scope.steps if isinstance(step, Item)]
    return bool(items) and items[-1].key is not None


class Digests:
    def __init__(self, values: ValueDigests, recorder: Recorder, attempt: int) -> None:
        self._values, self._recorder, self._attempt = values, recorder, attempt
        self._of_definition = cache(self._digest_definition)
        self._of_folder = cache(lambda folder: self.of_value(str(folder)))

    def of_dependencies(self, node: GraphNode, scope: Scope, whole: bool) -> dict[str, str]:
        """The names say what has changed when two attempts differ."""
        definition = self._of_definition(scope.file.definitions, node, whole)
        found = {"definition": definition, "needs": scope.upstream_stamp, **self._of_cwd(scope)}
        for name in scope.env.declared:
            found |= self._of_read(("env", name), scope)
        for read in scope.file.definitions.outside_reads(node, whole):
            found |= self._of_read(read, scope)
        return found

    def of_value(self, value: Any) -> str:
        """The same whether the value is in memory or in a file."""
        return self.of_masked(self._recorder.as_masked_json(value))

    def of_masked(self, json_chunks: Iterable[str]) -> str:
        """A value that cannot be read equals none of another attempt."""
        with suppress(RecordError, MissingSecret):
            return self._values.of_masked(json_chunks)[:_LENGTH]
        return digest(self._attempt)

    def _digest_definition(self, definitions: Definitions, node: GraphNode, whole: bool) -> str:
        data = definitions.as_data(node, whole, lambda inner: self._of_definition(definitions, inner, True))
        # The data has nothing named `branch`, as an error branch's nodes have digests of their own.
        return self.of_value([data, whole and node.spec.worktree and node.spec.worktree.branch])

    def _of_input(self, file: FileScope, name: str) -> dict[str, str]:
        if name not in file.input_digests:
            file.input_digests[name] = self._digest_input(file, name)
        return file.input_digests[name]

    def _digest_input(self, file: FileScope, name: str) -> dict[str, str]:
        value, caller, node = self.of_value(file.inputs[name]), file.caller, file.loaded.graph.root.parent
        if caller and node:
            sources = [field.source for field in node.template_fields if field.location[:2] == ("with", name)]
            if sources and (rest := self._beside_nodes(node.spec.templates()["with"][name], sources, caller)):
                return {f"passed.{name}": value, f"inputs.{name}": rest}
        return {f"inputs.{name}": value}

    def _of_variable(self, name: str, scope: Scope) -> dict[str, str]:
        if (value := scope.env.get(name)) is None or not counts_by_value(name):
            return {}
        if origin := scope.env.origins.get(name):
            if name not in origin.digests:
                origin.digests[name] = self._beside_nodes(origin.sources[name], [origin.sources[name]], origin.scope)
            if rest := origin.digests[name]:
                return {f"passed_env.{name}": self.of_value(value), f"env.{name}": rest}
        return {f"env.{name}": self.of_value(value)}

    def _of_cwd(self, scope: Scope) -> dict[str, str]:
        if origin := scope.cwd_origin:
            if not origin.digests:
                source, outer = origin.sources["cwd"], self._of_cwd(origin.scope)
                origin.digests["cwd"] = self._beside_nodes(source, [source], origin.scope, **outer)
            if rest := origin.digests["cwd"]:
                return {"passed_cwd": self._of_folder(self._folder_of(scope)), "cwd": rest}
        return {"cwd": self._of_folder(self._folder_of(scope))}

    def _folder_of(self, scope: Scope) -> Path:
        """A worktree that was taken over counts as if it lay among the run's own, where an import puts it."""
        if scope.worktree and scope.cwd.is_relative_to(scope.worktree.folder):
            return self._recorder.folder.worktrees / scope.cwd.relative_to(Path(scope.worktree.folder).parent)
        return scope.cwd

    def _beside_nodes(self, written: Any, sources: Iterable[str], scope: Scope, **found: str) -> str | None:
        """If those templates, or `found`, pass on a node's result: a digest of all else that shapes their value.

        What `with`, `env` or `cwd` passes on must count as it would if read directly: a new result repeats no act.
        """
        reads = {read[:2] for source in sources for read in scope.file.loaded.templates.reads(source)}
        found |= {key: each for read in reads for key, each in self._of_read(read, scope).items()}
        rest = sorted((key, each) for key, each in found.items() if not is_from_a_node(key))
        passes_on = len(rest) < len(found) or any(read[0] in ("nodes", "iteration") for read in reads)
        return self.of_value([written, rest]) if passes_on else None

    def _of_read(self, read: Read, scope: Scope) -> dict[str, str]:
        match read:
            case ("inputs", *keys):
                names = keys if keys and keys[0] in scope.file.inputs else scope.file.inputs
                dependencies = (self._of_input(scope.file, name) for name in names if not is_rotatable(name))
                return {key: each for of_one in dependencies for key, each in of_one.items()}
            case ("env", name) if name not in ("get", "items", "keys", "values"):
                return self._of_variable(name, scope)
            case ("env", *_):
                found = {
                    key: each for name in scope.env.origins for key, each in self._of_variable(name, scope).items()
                }
                others = (each for each in scope.whole_env.items() if each[0] not in scope.env.origins)
                return found | {
                    "environment": self.of_value(sorted(each for each in others if counts_by_value(each[0])))
                }
            case ("run", "attempt") | ("run",):
                return {"attempt": str(self._attempt)}
            case ("item", *keys) if _is_known_by_a_key(scope):
                item = scope.loops.names["item"]
                if keys and isinstance(item, dict) and keys[0] in item:
                    return {f"item.{keys[0]}": self.of_value(item[keys[0]])}
                return {"item": self.of_value(item)}
            case ("index", *_):
                return {"index": str(scope.loops.names.get("index"))}
            case ("nodes", node_id, field) if result := scope.results.get(scope.file.loaded.graph.prefix + node_id):
                return {".".join(read): self._of_field(result, field)}
        return {}

    def _of_field(self, result: Result, field: str) -> str:
        if field in ("status", "success"):
            return result.status
        if field not in result.digests:
            value: Any
            if field == "results":
                fields = ("status", "output", "stdout", "error")
                value = [[self._of_field(item, name) for name in fields] for item in result.items or []]
            else:
                own = {"output": result.output, "error": error_view(result.error), "messages": result.facts.stdout}
                value = own[field] if field in own else getattr(result.facts, field, None)
            if value is NO_OUTPUT:
                return "none"  # Its error branch may yet give it one.
            result.digests[field] = self.of_value(value)
        return result.digests[field]
