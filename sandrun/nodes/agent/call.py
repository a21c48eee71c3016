"""One call of a provider CLI: its prompt and command line, the run, and the verdict."""

import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sandrun.disk import PRIVATE_FOLDER
from sandrun.durations import format_duration
from sandrun.errors import AgentError, Failure, TemplateError
from sandrun.events import Usage
from sandrun.git.layout import layout_of, repository_of
from sandrun.light_dataclasses import light_dataclass
from sandrun.limits import MIB
from sandrun.nodes.agent.billing import Billing, is_free
from sandrun.nodes.agent.in_sandbox import in_sandbox, on_the_host, with_login_hint
from sandrun.nodes.agent.messages import messages_in
from sandrun.nodes.agent.watcher import AgentWatcher
from sandrun.nodes.contexts import PrepareContext, RunContext, last_line, limit, timeout_error
from sandrun.nodes.leaf import Action
from sandrun.process.clocks import Clock
from sandrun.process.spawn import Command, Ending, ProcessError
from sandrun.providers.answers import is_tool_call
from sandrun.providers.base import Call, CliFiles, Launch, Provider, Resume
from sandrun.providers.cli_home import take_file
from sandrun.providers.transcript import Transcript, agent_error, why_call_failed
from sandrun.records.recorder import Log
from sandrun.sandbox.programs import with_program
from sandrun.text import to_bytes

if TYPE_CHECKING:
    from sandrun.nodes.agent.spec import AgentNode

_STDOUT_BYTES = 256 * 1024
_SHARED_BY_WORKTREES = ("git stash",)
_SHOWN_CHARACTERS = 1000
_TAKING_OVER = (
    "Another agent began this task and was cut off. Some of its work may be done already, "
    "so look at the present state first and go on from there."
)


def prepare_call(spec: "AgentNode", context: PrepareContext, provider: Provider) -> Action:
    assert spec.permissions
    earlier = context.session
    exact = to_bytes(_final_prompt(spec, context, provider))
    prompt = exact.decode(errors="replace")  # A CLI may refuse bytes that are not UTF-8.
    allow, warnings = _allowed_commands(spec, context, provider)
    if to_bytes(prompt) != exact:
        warnings.append("the prompt has bytes that are not UTF-8; the agent gets U+FFFD in their place")
    model = spec.model and context.render.text(spec.model, "model")
    if is_free(str(spec.agent), model, context.free_models):
        provider = replace(provider, is_free=True)
    if context.sandbox:
        context = in_sandbox(context, provider, model)
    call = Call(
        model=model,
        permissions=spec.permissions,
        args=[context.render.text(item, "args") for item in spec.args],
        cwd=context.cwd,
        env=context.env,
        artifacts=context.artifacts,
        folder=context.folder,
        resume=_resume(spec, provider, earlier.id, context) if earlier else None,
        allow=allow,
        scripts=list(context.briefing.scripts),
        deny=_SHARED_BY_WORKTREES if _is_in_linked_worktree(context.cwd) else (),
        effort=spec.effort,
        usd_left=None if provider.is_free else context.usd_left,
    )
    launch = provider.launch(call)
    command = Command(launch.argv, context.cwd, {**context.env, **launch.env}, to_bytes(prompt))
    if context.sandbox:
        sandbox, command = with_program(context.sandbox, command)
        command = sandbox.wrap(command)
    else:
        command = on_the_host(command, context, provider, model)
    transcript = Transcript(prompt, spec.completion_signal, earlier.total if earlier else Usage())
    on_host = context.sandbox.on_host if context.sandbox else Path
    files = CliFiles({**context.env, **launch.env}, context.cwd, on_host, time.time())
    given: dict[str, Any] = {"argv": launch.argv, "prompt": prompt}
    if declared := context.providers.get(str(spec.agent)):
        given["format"] = declared.format  # For those who read its log.
    messages = partial(messages_in, str(given.get("format", spec.agent)) if provider.format else "text")
    invocation = _Invocation(
        spec, provider, call, prompt, launch, command, transcript, warnings, files, messages, context.declared
    )
    return with_login_hint(Action(given, invocation.perform), context.sandbox)


def _is_in_linked_worktree(cwd: Path) -> bool:
    tree = repository_of(cwd)
    if tree is None or os.path.isdir(f"{tree}/.git"):
        return False
    with suppress(OSError):
        layout = layout_of(tree)
        return layout.own != layout.common
    return False


def _allowed_commands(spec: "AgentNode", context: PrepareContext, provider: Provider) -> tuple[list[str], list[str]]:
    """Those that the CLI can take, and a warning for each other. `validate` has refused bad literals."""
    commands = [context.render.text(each, "allow") for each in spec.allow or [] if spec.permissions != "full"]
    problems = {each: why for each in commands if provider.takes_allow and (why := provider.allow_problem(each))}
    warnings = [f"not allowed, as {why}" for why in problems.values()]
    allowed = [each for each in commands if each not in problems]
    if spec.permissions != "full":
        allowed += [each for each in context.briefing.commands if each not in allowed]
    return allowed, warnings


def _final_prompt(spec: "AgentNode", context: PrepareContext, provider: Provider) -> str:
    assert spec.prompt
    mark = provider.mentions.mark if provider.mentions else str
    prompt = context.render.text(spec.prompt, "prompt", lambda value, _: mark(value))
    if not prompt.strip():
        raise TemplateError("the prompt is empty once its template is rendered")
    if prompt.lstrip().startswith("/") and not spec.prompt.lstrip().startswith("/"):
        prompt = provider.slash_guard + prompt
    if context.briefing.text and spec.agent != "echo":
        prompt = f"{prompt.rstrip()}\n\n{mark(context.briefing.text)}\n"
    if context.is_taking_over:
        prompt = f"{prompt.rstrip()}\n\n{_TAKING_OVER}\n"
    if spec.output_schema is not None:
        from sandrun.workflow.schemas import request_for

        prompt = f"{prompt.rstrip()}\n\n{mark(request_for(spec.output_schema))}\n"
    return provider.mentions.escape_marked(prompt, partial(_exists, context)) if provider.mentions else prompt


def _exists(context: PrepareContext, name: str) -> bool:
    path = context.cwd / name
    return os.path.lexists(context.sandbox.on_host(path) if context.sandbox else path)


def _resume(spec: "AgentNode", provider: Provider, session_id: str, context: PrepareContext) -> Resume:
    assert spec.session
    resume = Resume("fork" if spec.session.fork else "continue", session_id)
    if resume.mode == "fork" and provider.session_files:
        folder, pattern = provider.session_files(context.env, session_id)
        on_host = context.sandbox.on_host(folder) if context.sandbox else folder
        # A continued session may have several files, of which the largest holds the conversation.
        file = max(on_host.glob(pattern), key=_size, default=on_host / pattern)
        return replace(resume, file=folder / file.relative_to(on_host))
    return resume


def _size(file: Path) -> int:
    return file.lstat().st_size


def _written_tool_call(agent: str, answer: str) -> AgentError:
    return AgentError(
        f"{agent} gave no answer: its model wrote a tool call as text, so the tool did not run",
        detail=answer,
        detail_source="result",
        hint="use a model that can call tools, and check the chat template or tool parser of its server",
    )


@light_dataclass
class _Invocation:
    spec: "AgentNode"
    provider: Provider
    call: Call
    prompt: str
    launch: Launch
    command: Command
    transcript: Transcript
    warnings: list[str]
    files: CliFiles
    messages: Callable[[bytes], list[str]]
    declared_variables: Collection[str]

    async def perform(self, context: RunContext) -> Any:
        spec, transcript = self.spec, self.transcript
        for warning in self.warnings:
            context.warn(warning)
        for file, content in self.launch.files.items():
            with context.recorder.writing():
                for folder in reversed([*takewhile(lambda each: not each.exists(), file.parents)]):
                    folder.mkdir(PRIVATE_FOLDER)
            context.recorder.write_masked(file, [content])
        if self.provider.format is None and self.provider.calls_a_model:
            context.note_acting()  # Plain text does not show tool calls.
        clocks = context.clocks(spec.timeout, spec.idle_timeout, spec.completion_timeout)
        is_plain = self.provider.format is None
        with context.logs(live=is_plain, answer=self._final_answer, messages=self.messages) as (stdout, stderr):
            log = self.launch.session_log and self.files.on_host(self.launch.session_log)
            billing = Billing(self.provider, transcript, context, self.declared_variables)
            watcher = AgentWatcher(
                spec, self.provider, self.call, transcript, billing, context, clocks, stdout, stderr, log
            )
            try:
                ending = await context.spawner.run(self.command, watcher, clocks)
                watcher.read_last_line()
                if isinstance(ending, int) or ending == "completion":
                    watcher.read_afterwards(self.files)
            except ProcessError as error:
                raise AgentError(f"{spec.agent} {error}") from None
            except Failure as error:
                raise self._with_address(error) from None
            finally:
                watcher.close(self._take_usage_file())
                context.facts.session_id = transcript.session_id
        try:
            self._judge(ending, watcher, context, stdout, stderr)
        except Failure as error:
            raise self._with_address(error) from None
        answer = transcript.answer if self.provider.format else stdout.trimmed
        if isinstance(answer, str) and self.provider.calls_a_model and is_tool_call(answer, self.prompt):
            raise _written_tool_call(str(spec.agent), context.recorder.masker.clip(answer.strip(), _SHOWN_CHARACTERS))
        context.facts.completed = transcript.gave_signal
        if self.provider.calls_a_model and (reason := transcript.missed_signal):
            context.facts.missed_signal = reason
            context.warn(f"{spec.agent}'s completion signal did not count, as {reason}")
        return answer

    def _with_address(self, error: Failure) -> Failure:
        """Most CLIs say only that they could not connect."""
        if error.info.kind == "network" and self.provider.cli_home:
            from sandrun.nodes.agent.api_access import connection_hint

            hint = connection_hint(self.provider.program, self.provider.cli_home(self.call.env), self.call)
            error.info = replace(error.info, hint=hint or error.info.hint)
        return error

    def _final_answer(self) -> str | None:
        return self.transcript.answer if self.provider.format and self.transcript.is_finished else None

    def _take_usage_file(self) -> bytes:
        """The CLI writes it unmasked and for all to read, so it does not stay in the record."""
        file = self.launch.usage_file
        return take_file(self.files.on_host(file), MIB) if file else b""

    def _judge(self, ending: Ending, watcher: AgentWatcher, context: RunContext, stdout: Log, stderr: Log) -> None:
        spec, transcript, stream = self.spec, self.transcript, self.provider.format
        if ending == "alarm":
            assert watcher.alarm
            raise watcher.alarm
        if ending == "idle" or ending == "total":
            raise self._timeout(ending, watcher, stdout, stderr)
        context.facts.exit_code = exit_code = None if ending == "completion" else ending
        # A limit that came through `args` is not the run's budget, and fails the call like any other error.
        if transcript.own_limit and (spent := context.budget_error()):
            if transcript.own_limit.answer_is_whole and not transcript.pending:
                return
            raise spent
        has_answer = bool(transcript.answer.strip()) if stream else not stdout.is_blank
        if fault := why_call_failed(transcript, bool(stream), exit_code, has_answer):
            last_lines = stdout.last_lines(20, _STDOUT_BYTES)
            raise agent_error(
                f"{spec.agent} {fault}", transcript, stream, exit_code, stderr=stderr.two_ends(), stdout=last_lines
            )
        resume = self.call.resume
        if resume and stream and transcript.session_id is None:
            raise AgentError(f"{spec.agent} did not say that it resumed the session {resume.session_id}")
        if ending == "completion":
            waited = format_duration(limit(spec.completion_timeout))
            context.warn(
                f"{spec.agent} had finished but did not exit (completion_timeout is {waited}), so it was ended"
            )

    def _timeout(self, clock: Clock, watcher: AgentWatcher, stdout: Log, stderr: Log) -> Failure:
        spec, transcript = self.spec, self.transcript
        logs = (stderr, stdout) if watcher.stderr_came_last else (stdout, stderr)
        seen = watcher.reporter.last_seen or last_line(*logs)
        if background := watcher.reporter.background:
            seen += f"; it was waiting for {background}"
        if reason := transcript.missed_signal:
            seen += f"; its completion signal did not count, as {reason}"
        error = timeout_error(clock, str(spec.agent), spec.idle_timeout if clock == "idle" else spec.timeout, seen)
        facts = watcher.fault.facts() if watcher.fault else {}
        error.info = replace(error.info, reported=transcript.error.message if transcript.error else None, **facts)
        return error
