"""Digests let two attempts tell whether an execution is given the same things.

Each result is recorded with its dependencies, which map a name such as `definition`, `inputs.topic` or
`nodes.plan.output` to a digest. `why_rerun` compares them with the present ones and puts the first difference into
words. The digests are stored, so a change to how one is computed makes recorded work run again.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from sandrun.engine.definitions import Definitions
from sandrun.engine.results import NO_OUTPUT, Result, error_view
from sandrun.engine.scope import FileScope, Scope
from sandrun.errors import RecordError
from sandrun.event_values import Stored
from sandrun.execution_id import Item
from sandrun.masking import Masker, MissingSecret, is_rotatable, slow_hash
from sandrun.records.recorder import Recorder
from sandrun.text import digest, to_bytes
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.templates import Read

# A CI job that is run again gets these folders and files under other names.
_RUNNER_PATHS = (
    *(f"GITHUB_{name}" for name in ("OUTPUT", "ENV", "PATH", "STEP_SUMMARY", "STATE", "EVENT_PATH", "WORKSPACE")),
    *("RUNNER_TEMP", "RUNNER_WORKSPACE", "RUNNER_TOOL_CACHE", "CI_PROJECT_DIR", "CI_BUILDS_DIR", "WORKSPACE_TMP"),
    *("BUILDKITE_BUILD_CHECKOUT_PATH", "CIRCLE_WORKING_DIRECTORY", "AGENT_TEMPDIRECTORY", "BUILD_SOURCESDIRECTORY"),
)
# The shell or sandrun sets these for each command, or they name a temporary place.
_TRANSIENT_VARIABLES = {"_", "PWD", "OLDPWD", "SHLVL", "TMPDIR", "SSH_AUTH_SOCK", "SANDRUN_ARTIFACTS", *_RUNNER_PATHS}


@cache
def counts_by_value(variable: str) -> bool:
    """Tells whether a new value of the variable makes a node run again. A credential or a temporary path does not."""
    return not (variable in _TRANSIENT_VARIABLES or is_rotatable(variable))


def path_roles(checkout: str, store: str, env: Mapping[str, str]) -> dict[str, str]:
    """Maps each folder that may move between attempts to a name that stays the same."""
    roles = {env[name]: name for name in _RUNNER_PATHS if env.get(name, "").startswith("/")}
    roles[store] = "store"
    roles[checkout] = "checkout"
    return {path.rstrip("/"): role for path, role in roles.items()}


def path_pattern(paths: Iterable[bytes]) -> re.Pattern[bytes]:
    """Finds these absolute paths in text or in JSON, but not as a part of another path or name.

    The slash comes before the look behind, so that the search can skip from one slash to the next.
    """
    longest_first = b"|".join(re.escape(path[1:]) for path in sorted(paths, key=len, reverse=True))
    return re.compile(rb"/(?:(?<=\\n/)|(?<![\w./-]/))(?:%s)(?![\w.-])" % longest_first)


class ValueDigests:
    """Digests a value by its real content, with two exceptions.

    A known path is replaced by its role. A secret goes through scrypt, so that a stored digest is no cheap test of a
    guess at it. A secret that is named as a password, token or API key is left out, so that it can be rotated.
    """

    def __init__(self, masker: Masker, salt: str, roles: Mapping[str, str]) -> None:
        self._masker = masker
        self._salt = to_bytes(salt)
        self._roles = {json.dumps(path)[1:-1].encode(): f"<{role}>".encode() for path, role in roles.items() if path}

    def of(self, value: Any) -> str:
        return self.of_masked([json.dumps(self._masker.mask(value))])

    def of_masked(self, json_chunks: Iterable[str]) -> str:
        """Digests JSON text whose secrets are masked. It raises MissingSecret if one of them is now unknown."""
        secrets: dict[bytes, int] = {}

        def stand_in(label: str, secret: bytes) -> bytes:
            if is_rotatable(label.rpartition(".")[2]):
                return b"<login>"
            number = secrets.setdefault(secret, len(secrets))
            return b"<secret %d>" % number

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
_REASONS = {
    "definition": "its definition has changed",
    "needs": "something before it ran again",
    "cwd": "its folder has changed",
    "passed_cwd": "its folder has changed",
    "index": "its item has moved in the list",
    "attempt": "it reads the attempt's number",
    "environment": "it reads the whole environment, which has changed",
    "output": "a secret in its output has changed",
}
_DESCRIPTIONS = {
    "inputs": "the input {}",
    "passed": "the input {}",
    "env": "the variable {}",
    "passed_env": "the variable {}",
    "image": "the image of `{}`",
}


def is_from_a_node(dependency: str) -> bool:
    """Tells whether the dependency is another node's value, read directly or through an input, `env` or `cwd`."""
    return dependency.partition(".")[0] in ("nodes", "passed", "passed_env", "passed_cwd", "item")


def why_rerun(then: Mapping[str, str], now: Mapping[str, str], *, heeds_nodes: bool = True) -> str | None:
    """Returns why an execution must run again, or None if its dependencies are as they were.

    Without `heeds_nodes`, a change in another node's value is ignored.
    """
    differing = [name for name in {**now, **then} if then.get(name) != now.get(name)]
    # `needs` comes last, as any other reason tells the user more.
    for name in sorted(differing, key=lambda name: name == "needs"):
        if heeds_nodes or not is_from_a_node(name):
            return _describe_change(name)
    return None


def _describe_change(dependency: str) -> str:
    if dependency in _REASONS:
        return _REASONS[dependency]
    kind, _, name = dependency.partition(".")
    if kind in _DESCRIPTIONS:
        return f"{_DESCRIPTIONS[kind].format(name)} has changed"
    return f"`{dependency}` has changed"


def _is_known_by_a_key(scope: Scope) -> bool:
    """Tells whether the nearest item is a backlog's. Any other is identified by its value, so it cannot change."""
    items = [step for step in scope.steps if isinstance(step, Item)]
    return bool(items) and items[-1].key is not None


class Digests:
    """Computes the dependencies of one attempt's executions."""

    def __init__(self, values: ValueDigests, recorder: Recorder, attempt: int) -> None:
        self._values = values
        self._recorder = recorder
        self._attempt = attempt
        self._of_definition = cache(self._digest_definition)
        self._of_folder = cache(lambda folder: self.of_value(str(folder)))

    def of_dependencies(self, node: GraphNode, scope: Scope, in_full: bool) -> dict[str, str]:
        """Returns a digest of each thing that the execution depends on, under a name that can explain a rerun."""
        definition = self._of_definition(scope.file.definitions, node, in_full)
        found = {"definition": definition, "needs": scope.upstream_stamp, **self._of_cwd(scope)}
        for name in scope.env.declared:
            found |= self._of_read(("env", name), scope)
        for read in scope.file.definitions.outside_reads(node, in_full):
            found |= self._of_read(read, scope)
        return found

    def of_value(self, value: Any) -> str:
        """Returns a digest that is the same whether the value is in memory or in a file."""
        return self.of_masked(self._recorder.as_masked_json(value))

    def of_secrets_in(self, output: Any) -> dict[str, str]:
        """Returns a dependency on the secrets in an output, or none if it holds no secret.

        A mask is restored from the present environment, which would alter the output if the secret has changed.
        """
        if isinstance(output, Stored):
            if output.masks:
                return {"output": self.of_masked([json.dumps(output.masks)])}
        elif output is not NO_OUTPUT and self._recorder.masker.mask(output) != output:
            return {"output": self.of_value(output)}
        return {}

    def of_masked(self, json_chunks: Iterable[str]) -> str:
        """Digests masked JSON text. If it cannot be read or a secret is missing, no other attempt gets that digest."""
        with suppress(RecordError, MissingSecret):
            return self._values.of_masked(json_chunks)[:_LENGTH]
        return digest(self._attempt)

    def _digest_definition(self, definitions: Definitions, node: GraphNode, in_full: bool) -> str:
        data = definitions.as_data(node, in_full, lambda inner: self._of_definition(definitions, inner, True))
        # The data has nothing named `branch`, as an error branch's nodes have digests of their own.
        return self.of_value([data, in_full and node.spec.worktree and node.spec.worktree.branch])

    def _of_input(self, file: FileScope, name: str) -> dict[str, str]:
        if name not in file.input_digests:
            file.input_digests[name] = self._digest_input(file, name)
        return file.input_digests[name]

    def _digest_input(self, file: FileScope, name: str) -> dict[str, str]:
        """Returns the dependencies on one input. If `with` passes a node's value in, that gets an entry of its own."""
        value = self.of_value(file.inputs[name])
        calling_node = file.loaded.graph.root.parent
        if file.caller and calling_node:
            sources = [field.source for field in calling_node.template_fields if field.location[:2] == ("with", name)]
            if sources:
                written = calling_node.spec.templates()["with"][name]
                rest = self._without_node_values(written, sources, file.caller)
                if rest:
                    return {f"passed.{name}": value, f"inputs.{name}": rest}
        return {f"inputs.{name}": value}

    def _of_variable(self, name: str, scope: Scope) -> dict[str, str]:
        value = scope.env.get(name)
        if value is None or not counts_by_value(name):
            return {}
        origin = scope.env.origins.get(name)
        if origin:
            if name not in origin.digests:
                source = origin.sources[name]
                origin.digests[name] = self._without_node_values(source, [source], origin.scope)
            rest = origin.digests[name]
            if rest:
                return {f"passed_env.{name}": self.of_value(value), f"env.{name}": rest}
        return {f"env.{name}": self.of_value(value)}

    def _of_cwd(self, scope: Scope) -> dict[str, str]:
        origin = scope.workplace.cwd_origin
        if origin:
            if not origin.digests:
                source = origin.sources["cwd"]
                outer = self._of_cwd(origin.scope)
                origin.digests["cwd"] = self._without_node_values(source, [source], origin.scope, **outer)
            rest = origin.digests["cwd"]
            if rest:
                return {"passed_cwd": self._of_folder(self._folder_of(scope)), "cwd": rest}
        return {"cwd": self._of_folder(self._folder_of(scope))}

    def _folder_of(self, scope: Scope) -> Path:
        """Returns the `cwd` to digest.

        A worktree that was taken over counts as if it lay among the run's own, where an import puts it.
        """
        cwd = scope.workplace.cwd
        worktree = scope.workplace.worktree_around_cwd
        if worktree:
            return self._recorder.folder.worktrees / cwd.relative_to(Path(worktree.folder).parent)
        return cwd

    def _without_node_values(self, written: Any, sources: Iterable[str], scope: Scope, **found: str) -> str | None:
        """Digests all that shapes a templated value except nodes' results. Returns None if it passes on no result.

        A result that `with`, `env` or `cwd` passes on must count as it would if it were read directly, so that a new
        result repeats no act. `found` holds further dependencies of the value.
        """
        reads = {read[:2] for source in sources for read in scope.file.loaded.templates.reads(source)}
        for read in reads:
            found |= self._of_read(read, scope)
        rest = sorted((key, each) for key, each in found.items() if not is_from_a_node(key))
        passes_on_a_result = len(rest) < len(found) or any(read[0] in ("nodes", "iteration") for read in reads)
        if not passes_on_a_result:
            return None
        return self.of_value([written, rest])

    def _of_read(self, read: Read, scope: Scope) -> dict[str, str]:
        match read:
            case ("inputs", *keys):
                if keys and keys[0] in scope.file.inputs:
                    return self._of_inputs(scope.file, keys)
                return self._of_inputs(scope.file, scope.file.inputs)
            case ("env", name) if name not in ("get", "items", "keys", "values"):
                return self._of_variable(name, scope)
            case ("env", *_):
                return self._of_environment(scope)
            case ("run", "attempt") | ("run",):
                return {"attempt": str(self._attempt)}
            case ("item", *keys) if _is_known_by_a_key(scope):
                item = scope.loops.names["item"]
                if keys and isinstance(item, dict) and keys[0] in item:
                    return {f"item.{keys[0]}": self.of_value(item[keys[0]])}
                return {"item": self.of_value(item)}
            case ("index", *_):
                return {"index": str(scope.loops.names.get("index"))}
            case ("nodes", node_id, field):
                result = scope.results.get(scope.file.loaded.graph.prefix + node_id)
                if result:
                    return {".".join(read): self._of_field(result, field)}
        return {}

    def _of_inputs(self, file: FileScope, names: Iterable[str]) -> dict[str, str]:
        found: dict[str, str] = {}
        for name in names:
            if not is_rotatable(name):
                found |= self._of_input(file, name)
        return found

    def _of_environment(self, scope: Scope) -> dict[str, str]:
        """Returns the dependencies of a template that reads all of `env`."""
        found: dict[str, str] = {}
        for name in scope.env.origins:
            found |= self._of_variable(name, scope)
        others = [
            (name, value)
            for name, value in scope.whole_env.items()
            if name not in scope.env.origins and counts_by_value(name)
        ]
        found["environment"] = self.of_value(sorted(others))
        return found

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
