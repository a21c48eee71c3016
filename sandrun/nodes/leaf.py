"""The contract between the engine and every kind of node that does work of its own.

A `LeafNode` turns a `PrepareContext` into an `Action`, which is performed and recorded with a `RunContext`.
"""

import codecs
import math
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sandrun import limits
from sandrun.durations import format_duration
from sandrun.errors import Failure, IdleTimeoutError, NodeTimeoutError, OutputError
from sandrun.event_values import Stored, Usage
from sandrun.events import NodeActed, NodeHeard, NodePrinted, Notice
from sandrun.masking.credentials import Flow, Secrecy
from sandrun.process.clocks import Clock, Clocks
from sandrun.process.spawn import Spawner
from sandrun.records.recorder import Log, Recorder
from sandrun.records.side_files import Answer
from sandrun.records.store import RunFolder
from sandrun.text import from_bytes
from sandrun.workflow.checks import Problems
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.models import BaseNode, Workflow
from sandrun.workflow.options import DeclaredProvider
from sandrun.workflow.templates import Renderer

if TYPE_CHECKING:
    from sandrun.sandbox.spec import Sandbox

LAST_SEEN_CHARACTERS = 300


@dataclass(eq=False, repr=False)
class EarlierSession:
    """A conversation that an agent carries on, with what it has used so far."""

    id: str
    total: Usage


@dataclass(eq=False, repr=False)
class Briefing:
    """What the engine adds to an agent's call."""

    text: str = ""
    """This follows the prompt."""
    commands: Sequence[str] = ()
    """The agent may run these, as if by `allow`."""
    scripts: Mapping[Path, str] = field(default_factory=dict)
    """The text of each command that is a script for the engine to write, by its path. Each has its own folder."""


class AgentSetting:
    """What only an agent needs to prepare its call."""

    def __init__(
        self,
        *,
        providers: Mapping[str, DeclaredProvider] | None = None,
        free_models: Sequence[str] = (),
        usd_left: float | None = None,
        session: EarlierSession | None = None,
        briefing: Briefing | None = None,
        is_taking_over: bool = False,
    ) -> None:
        self.providers = providers or {}
        self.free_models = free_models
        self.usd_left = usd_left
        self.session = session
        self.briefing = briefing or Briefing()
        self.is_taking_over = is_taking_over
        """The agent takes over from another that had begun the work."""


@dataclass(eq=False, repr=False)
class PrepareContext:
    """What a node needs to render its templates and build its command or request, with nothing started yet."""

    render: Renderer
    cwd: Path
    env: Mapping[str, str]
    run_folder: RunFolder
    folder: Path
    """The node's logs go here, and so do the files for an agent's CLI."""
    agent: AgentSetting = field(default_factory=AgentSetting)
    sandbox: "Sandbox | None" = None
    declared: Mapping[str, str] = field(default_factory=dict)
    """A sandbox lets in only this part of `env`."""
    end_mark: Path | None = None
    """A command's keeper is to leave the time of its end on this file."""

    def on_host(self, path: Path) -> Path:
        """Where a path that the node's program sees lies outside its sandbox."""
        if self.sandbox:
            return self.sandbox.on_host(path)
        return path


@dataclass(eq=False, repr=False)
class Facts:
    """What is known about an execution, whether or not it succeeds."""

    stdout: Stored | None = None
    stderr: Stored | None = None
    exit_code: int | None = None
    completed: bool = False
    """The agent gave its completion signal."""
    missed_signal: str | None = None
    """Why a completion signal that was seen did not count."""
    session_id: str | None = None
    agent: str | None = None
    """The provider that answered, or whose error it is."""
    branch: str | None = None
    commits: tuple[str, ...] | None = None


@dataclass(eq=False, repr=False, kw_only=True)
class NodeRecord:
    """One execution's part of the run's record: its events, its logs and its facts."""

    recorder: Recorder
    identity: dict[str, Any]
    """The fields that each of its events starts with."""
    folder: str
    facts: Facts
    shows_output: bool = False
    shows_results: bool = False
    """The results of an agent's tool calls are shown too."""
    learn_secrets: Callable[[str, Any], None] | None = None
    """Takes each field, such as `output`, of a node that prints a secret, before any of it is shown or stored."""

    def warn(self, message: str) -> None:
        self.recorder.emit(Notice(message=message, path=self.identity["path"]))

    def warn_once(self, message: str) -> None:
        """Warns of something that would be the same in every call of the attempt."""
        if self.recorder.is_first_time(message):
            self.warn(message)

    def clocks(self, total: float | None, idle: float | None, completion: float | None = None) -> Clocks:
        """Clocks for a command, which report each restart so that a live view can count down."""

        def report_restart(seconds: float, has_finished: bool) -> None:
            self.recorder.emit(NodeHeard(**self.identity, limit=seconds, has_finished=has_finished))

        return Clocks(limit(total), limit(idle), limit(completion), report_restart)

    def printer(self) -> Callable[[bytes], None]:
        """Returns a function that shows one stream, masked already, to those who watch the run."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")

        def show(data: bytes) -> None:
            self.recorder.emit(NodePrinted(**self.identity, text=decoder.decode(data)))

        return show

    @contextmanager
    def logs(
        self,
        *,
        live: bool,
        answer: Callable[[], str | None] = lambda: None,
        messages: Callable[[bytes], list[str]] = lambda _: [],
    ) -> Iterator[tuple[Log, Log]]:
        """Opens the logs of stdout and stderr. `live` says whether they are for people to watch.

        `answer` and `messages` are called only if the node prints a secret. `answer` gives the node's output, where
        that is not all of stdout, and `messages` finds an agent's messages in stdout.
        """
        stdout = self._open_log("stdout", live)
        stderr = self._open_log("stderr", live)
        try:
            yield stdout, stderr
        finally:
            if self.learn_secrets:
                self.learn_secrets("output", answer() or from_bytes(stdout.held))
                self.learn_secrets("messages", messages(stdout.held))
                self.learn_secrets("stdout", from_bytes(stdout.held))
                self.learn_secrets("stderr", from_bytes(stderr.held))
                if not stdout.held.strip():
                    self._guess_secrets(from_bytes(stderr.held))
            stdout.close()
            stderr.close()
            self.facts.stdout = stdout.whole
            self.facts.stderr = stderr.whole
        if stdout.is_cut or stderr.is_cut:
            most = limits.in_mib(limits.LINE_BYTES)
            raise OutputError(f"a node whose output reaches a secret variable may print at most {most}")

    def _open_log(self, stream: str, live: bool) -> Log:
        tap = self.printer() if live and self.shows_output else None
        return Log(self.recorder, f"{self.folder}/{stream}.log", tap, holds_back=self.learn_secrets is not None)

    def _guess_secrets(self, stderr: str) -> None:
        """Masks what looks random in the stderr of a node that ended before it printed its secret.

        A trace such as that of `set -x` may show the secret all the same.
        """
        guess = Flow("stderr", Secrecy.SECRET_IF_RANDOM)
        self.recorder.masker.add_found(guess.secrets_in(self.identity["key"], stderr))


class Effects:
    """Records that a node has begun to affect the world, so that a resume knows whether it may run again."""

    def __init__(
        self, record: NodeRecord, fingerprint: Callable[[], str], *, idempotent: bool, needs_record: bool
    ) -> None:
        """`needs_record` is false for clean-up, which runs even on a full disk."""
        self._record = record
        self._fingerprint = fingerprint
        self._idempotent = idempotent
        self._needs_record = needs_record
        self.have_begun = False

    def begin(self) -> None:
        """Records, once, that the node may have acted. One that is not idempotent waits until that is on the disk."""
        if self.have_begun:
            return
        self.have_begun = True
        recorder = self._record.recorder
        recorder.emit(NodeActed(**self._record.identity, fingerprint=self._fingerprint()))
        if not self._idempotent:
            recorder.sync()
            self.require_record()

    def require_record(self) -> None:
        """Raises the recorder's failure, if it can no longer write."""
        failure = self._record.recorder.failure
        if failure and self._needs_record:
            raise failure


class NodeSpending:
    """What a node's agents have used, and whether the run can afford more."""

    def __init__(self, budget_error: Callable[[], Failure | None], used_before: Usage) -> None:
        self.budget_error = budget_error
        self.used_before = used_before
        """What the agents used that came before this one in the node's list."""
        self.used = used_before
        """`used_before`, plus what this agent has reported so far."""


@dataclass(eq=False, repr=False, kw_only=True)
class RunContext:
    """What a node needs while it runs."""

    record: NodeRecord
    effects: Effects
    spending: NodeSpending
    spawner: Spawner
    ask: Callable[[str, Sequence[str]], Awaitable[Answer]]
    """Puts a question and its choices to a person. Raises Waiting if there is no answer yet."""
    tool_calls: list[str] | None = None
    """If there is a list, it gets the main argument of each tool call of an agent."""


def limit(seconds: float | None) -> float:
    """A time limit as a number, where None means that there is none."""
    return math.inf if seconds is None else seconds


def timeout_error(clock: Clock, who: str, seconds: float | None, last_seen: str) -> Failure:
    seen = f"the last thing seen was: {last_seen}" if last_seen else "it had printed nothing"
    if clock == "idle":
        return IdleTimeoutError(f"{who} was silent for its idle_timeout of {format_duration(limit(seconds))}; {seen}")
    return NodeTimeoutError(f"{who} did not finish within its timeout of {format_duration(limit(seconds))}; {seen}")


def last_line(*logs: Log) -> str:
    """The last line of the first of these logs that has one."""
    for log in logs:
        line = log.last_lines(1, LAST_SEEN_CHARACTERS)
        if line:
            return line
    return ""


@dataclass(eq=False, repr=False)
class Action:
    """A node's work, ready to start."""

    given: dict[str, Any]
    """What the record and --dry-run show of the work."""
    perform: Callable[[RunContext], Awaitable[Any]]
    """Returns the output, or raises a Failure, or Waiting."""


class Waiting(Exception):
    """The node cannot end in this attempt, as it needs something from outside the run. This is no failure.

    Its followers do not start and all else goes on. The groups, loops and worktrees around it then wait too, with
    no `finally` and no commit, and the next attempt runs it again.
    """


class LeafNode(BaseNode):
    """A kind must have `prepare`. It overrides the other methods, and the traits of BaseNode, where it differs."""

    def prepare(self, context: PrepareContext) -> Action:
        """Renders the node's templates into an action. It starts nothing, as --dry-run calls it too."""
        raise NotImplementedError

    async def prepare_to_run(self, context: PrepareContext, spawner: Spawner) -> Action:
        """A run calls this in place of `prepare`, so that a kind can ask this machine something first."""
        return self.prepare(context)

    def problems(self) -> Problems:
        """What makes the file invalid, each with its location from the node."""
        return iter(())

    def warnings(self, node: GraphNode, loaded: LoadedWorkflow) -> Problems:
        """What is valid but probably not what its author wants."""
        return iter(())

    def needed_program(self, workflow: Workflow) -> tuple[str, str] | None:
        """A program to look for before any node runs, and how to get it."""
        return None

    def filtered_templates(self) -> list[tuple[str, Secrecy]]:
        """The templates from whose values the node may pick its output, as `jq` does from its stdin.

        If that output is a secret, each template's `Secrecy` says how far its values count as secret too.
        """
        return []
