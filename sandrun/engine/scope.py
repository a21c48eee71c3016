"""What a node inherits from the groups and loops around it."""

import os
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import field, replace
from pathlib import Path
from typing import Any

from sandrun.engine.failure_scopes import FailureScope, Stopwatch
from sandrun.engine.results import Result
from sandrun.errors import ErrorInfo
from sandrun.events import Section, Worktree
from sandrun.execution_id import Step
from sandrun.light_dataclasses import light_dataclass
from sandrun.sandbox.spec import Sandbox


@light_dataclass
class Parent:
    """The recorded execution around a node. It collects the results of those directly inside it."""

    key: str | None
    children: list[tuple[Section, Result]] = field(default_factory=list)

    def results(self, *sections: Section) -> list[Result]:
        return [result for section, result in self.children if section in sections]


@light_dataclass
class Scope:
    results: ChainMap[str, Result]
    failure_scope: FailureScope
    cwd: Path
    env: Mapping[str, str]
    """What the workflow has declared so far, over the runner's own environment."""
    parent: Parent
    section: Section = "nodes"
    worktree: Worktree | None = None
    worktree_env: Mapping[str, str] = field(default_factory=dict)
    """Variables that point programs at the worktree. A declared one beats them, and a resume does not compare them."""
    sandbox: Sandbox | None = None
    """As declared. Each command adds its working folder and what else it needs."""
    upstream_version: str = ""
    """Stands for all the work that came before: it changes when any of that runs again."""
    loop_names: Mapping[str, Any] = field(default_factory=dict)
    last_round: Mapping[str, Result] | None = None
    steps: tuple[Step, ...] = ()
    stopwatches: tuple[Stopwatch, ...] = ()
    run_error: ErrorInfo | None = None
    always_run: bool = False
    is_cleanup: bool = False
    """In `finally`."""
    is_reaction: bool = False
    """In `finally` or a `then: stop` branch, which answer each new ending anew."""

    @property
    def whole_env(self) -> dict[str, str]:
        return {**os.environ, **self.env}

    @property
    def declared_env(self) -> dict[str, str]:
        """A declared PYTHONPATH must not turn Python back to the checkout, so the worktree's entry stays first."""
        env = {**self.worktree_env, **self.env}
        if "PYTHONPATH" in self.env and (ours := self.worktree_env.get("PYTHONPATH")):
            env["PYTHONPATH"] = os.pathsep.join([ours.split(os.pathsep)[0], self.env["PYTHONPATH"]])
        return env

    def one_pass(self, step: Step, **loop_names: Any) -> "Scope":
        """The scope of one item or round."""
        return replace(
            self,
            results=self.results.new_child(),
            loop_names={**self.loop_names, **loop_names},
            steps=(*self.steps, step),
        )
