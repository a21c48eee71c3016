"""What a leaf node is given to do its work, and what is noted about that work."""

import codecs
import math
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import field
from pathlib import Path
from typing import Any

from sandrun import limits
from sandrun.durations import format_duration
from sandrun.errors import Failure, IdleTimeoutError, NodeTimeoutError, OutputError
from sandrun.events import NodeActed, NodeHeard, NodePrinted, Notice, Stored, Usage
from sandrun.light_dataclasses import light_dataclass, mutable_dataclass
from sandrun.masking.credentials import Flow, Secrecy
from sandrun.process.clocks import Clock, Clocks
from sandrun.process.spawn import Spawner
from sandrun.records.answers import Answer
from sandrun.records.recorder import Log, Recorder
from sandrun.sandbox.spec import Sandbox
from sandrun.text import from_bytes
from sandrun.workflow.options import DeclaredProvider
from sandrun.workflow.templates import Renderer

LAST_SEEN_CHARACTERS = 300


@light_dataclass
class EarlierSession:
    id: str
    total: Usage


@light_dataclass
class Briefing:
    """What the engine adds to an agent's call."""

    text: str = ""
    """It follows the prompt."""
    commands: Sequence[str] = ()
    """The agent may run these, as if by `allow`."""
    scripts: Mapping[Path, str] = field(default_factory=dict)
    """Those of the commands that the engine writes, with their text. Each has a folder of its own."""


@light_dataclass
class PrepareContext:
    """What a node needs to render its templates and build its command or request, with nothing started yet."""

    render: Renderer
    cwd: Path
    env: Mapping[str, str]
    artifacts: Path
    folder: Path
    providers: Mapping[str, DeclaredProvider] = field(default_factory=dict)
    session: EarlierSession | None = None
    """The conversation that an agent carries on."""
    sandbox: Sandbox | None = None
    declared: Mapping[str, str] = field(default_factory=dict)
    """The part of `env` that a sandbox lets in."""
    sessions: Path = Path()
    usd_left: float | None = None
    free_models: Sequence[str] = ()
    is_taking_over: bool = False
    """From an agent that had begun the work."""
    briefing: Briefing = field(default_factory=Briefing)


@mutable_dataclass
class Facts:
    """What is known about an execution, whether or not it succeeds."""

    stdout: Stored | None = None
    stderr: Stored | None = None
    exit_code: int | None = None
    completed: bool = False
    missed_signal: str | None = None
    """Why a completion signal that was seen did not count."""
    session_id: str | None = None
    agent: str | None = None
    """The provider that answered, or whose error it is."""
    branch: str | None = None
    commits: tuple[str, ...] | None = None


@mutable_dataclass
class RunContext:
    """What a node needs while it runs: the spawner, its logs and the record."""

    identity: dict[str, Any]
    """The fields that each of its events starts with."""
    fingerprint: Callable[[], str]
    idempotent: bool
    folder: str
    recorder: Recorder
    spawner: Spawner
    facts: Facts
    shows_output: bool
    needs_record: bool
    """False for clean-up, which runs even on a full disk."""
    budget_error: Callable[[], Failure | None]
    ask: Callable[[str, Sequence[str]], Awaitable[Answer]]
    """Puts a question and its choices to a person. Raises Waiting if there is no answer yet."""
    learn_secrets: Callable[[str, Any], None] | None = None
    """Takes each field, such as `output`, of a node that prints a secret, before any of it is shown or stored."""
    used_before: Usage = field(default_factory=Usage)
    """By the agents that came before this one in the node's list."""
    shows_results: bool = False
    """Those of an agent's tool calls."""
    tool_calls: list[str] | None = None
    """If there is a list, it gets the main argument of each tool call of an agent."""
    used: Usage | None = field(default=None, init=False)
    has_acted: bool = field(default=False, init=False)

    def require_record(self) -> None:
        if self.recorder.failure and self.needs_record:
            raise self.recorder.failure

    def warn(self, message: str) -> None:
        self.recorder.emit(Notice(message=message, path=self.identity["path"]))

    def warn_once(self, message: str) -> None:
        """For what would be the same in every call of the attempt."""
        if message not in self.recorder.warned:
            self.recorder.warned.add(message)
            self.warn(message)

    def note_acting(self) -> None:
        if not self.has_acted:
            self.has_acted = True
            self.recorder.emit(NodeActed(**self.identity, fingerprint=self.fingerprint()))
            if not self.idempotent:
                self.recorder.sync()
                self.require_record()

    def clocks(self, total: float | None, idle: float | None, completion: float | None = None) -> Clocks:
        def tell(seconds: float, has_finished: bool) -> None:
            self.recorder.emit(NodeHeard(**self.identity, limit=seconds, has_finished=has_finished))

        return Clocks(limit(total), limit(idle), limit(completion), tell)

    def printer(self) -> Callable[[bytes], None]:
        """Shows one stream, masked already, to those who watch the run."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")

        def show(data: bytes) -> None:
            self.recorder.emit(NodePrinted(**self.identity, text=decoder.decode(data)))

        return show

    def log(self, stream: str, *, live: bool) -> Log:
        """`live` says whether the stream is for people to watch."""
        tap = self.printer() if live and self.shows_output else None
        return Log(self.recorder, f"{self.folder}/{stream}.log", tap, holds_back=self.learn_secrets is not None)

    @contextmanager
    def logs(
        self,
        *,
        live: bool,
        answer: Callable[[], str | None] = lambda: None,
        messages: Callable[[bytes], list[str]] = lambda _: [],
    ) -> Iterator[tuple[Log, Log]]:
        """`answer` gives the output, where that is not all of stdout, and `messages` an agent's, from its stdout."""
        stdout, stderr = self.log("stdout", live=live), self.log("stderr", live=live)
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
            self.facts.stdout, self.facts.stderr = stdout.whole, stderr.whole
        if stdout.is_cut or stderr.is_cut:
            most = limits.in_mib(limits.LINE_BYTES)
            raise OutputError(f"a node whose output reaches a secret variable may print at most {most}")

    def _guess_secrets(self, stderr: str) -> None:
        """It ended before it printed its secret, which a trace such as that of `set -x` may show all the same."""
        guess = Flow("stderr", Secrecy.SECRET_IF_RANDOM)
        self.recorder.masker.add_found(guess.secrets_in(self.identity["key"], stderr))


def limit(seconds: float | None) -> float:
    return math.inf if seconds is None else seconds


def timeout_error(clock: Clock, who: str, seconds: float | None, last_seen: str) -> Failure:
    seen = f"the last thing seen was: {last_seen}" if last_seen else "it had printed nothing"
    if clock == "idle":
        return IdleTimeoutError(f"{who} was silent for its idle_timeout of {format_duration(limit(seconds))}; {seen}")
    return NodeTimeoutError(f"{who} did not finish within its timeout of {format_duration(limit(seconds))}; {seen}")


def last_line(*logs: Log) -> str:
    return next(filter(None, (log.last_lines(1, LAST_SEEN_CHARACTERS) for log in logs)), "")
