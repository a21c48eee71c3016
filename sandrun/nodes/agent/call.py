"""Runs one planned call of a provider's CLI, and gives its answer or its error."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any
from urllib.parse import urlsplit

from sandrun.disk import PRIVATE_FOLDER
from sandrun.durations import format_duration
from sandrun.errors import AgentError, Failure
from sandrun.event_values import Stored
from sandrun.limits import MIB
from sandrun.nodes.agent.keys import AgentKeys
from sandrun.nodes.agent.plan import CallPlan, plan_call, render_prompt
from sandrun.nodes.agent.stream_log import messages_in
from sandrun.nodes.agent.watcher import AgentWatcher
from sandrun.nodes.leaf import Action, PrepareContext, RunContext, limit, timeout_error
from sandrun.process.clocks import Clock, Clocks
from sandrun.process.spawn import Command, Ending, ProcessError
from sandrun.providers.answers import is_tool_call
from sandrun.providers.base import Provider
from sandrun.providers.cli_home import UserSettings, read_settings, take_file
from sandrun.providers.transcript import Transcript, agent_error, why_call_failed
from sandrun.records.recorder import Log
from sandrun.text import from_bytes

_STDOUT_LINES = 20
_STDOUT_BYTES = 256 * 1024
_SHOWN_CHARACTERS = 1000


def prepare_call(spec: AgentKeys, context: PrepareContext, provider: Provider) -> Action:
    """Prepares a call that has no sandbox."""
    plan = plan_call(spec, context, provider, render_prompt(spec, context, provider))
    return action_of(plan._replace(command=_sharing_login(plan, context)))


def _sharing_login(plan: CallPlan, context: PrepareContext) -> Command:
    """Returns the call's command, made to take turns with other calls at renewing a subscription's login."""
    if plan.provider.cli_home is None:
        return plan.command
    home = plan.provider.cli_home(context.env)
    if not (home.subscriptions and os.path.isfile(home.logins[0])):
        return plan.command
    from sandrun.logins import COPIES_FOLDER, in_turn

    return in_turn(plan.command, home, plan.call.model, context.run_folder.home / COPIES_FOLDER)


def action_of(plan: CallPlan) -> Action:
    """The work of running a planned call."""

    async def perform(context: RunContext) -> Any:
        try:
            return await _RunningCall(plan, context).run()
        except Failure as error:
            if error.info.kind == "network":
                error.info = replace(error.info, hint=_connection_hint(plan) or error.info.hint)
            raise

    return Action(plan.given, perform)


class _RunningCall:
    """One call, from the files that it needs to its verdict."""

    def __init__(self, plan: CallPlan, context: RunContext) -> None:
        self._plan = plan
        self._spec = plan.spec
        self._context = context
        self._record = context.record
        self._transcript = Transcript(plan.prompt, plan.spec.completion_signal, plan.session_so_far)

    async def run(self) -> str | Stored:
        """Returns the agent's answer."""
        plan = self._plan
        for warning in plan.warnings:
            self._record.warn(warning)
        self._write_launch_files()
        is_plain_text = plan.provider.format is None
        if is_plain_text and plan.provider.calls_a_model:
            self._context.effects.begin()  # Plain text does not show tool calls.
        clocks = self._record.clocks(self._spec.timeout, self._spec.idle_timeout, self._spec.completion_timeout)
        messages = partial(messages_in, plan.stream_format_name)
        with self._record.logs(live=is_plain_text, answer=self._final_answer, messages=messages) as (stdout, stderr):
            watcher = AgentWatcher(plan, self._transcript, self._context, clocks, stdout, stderr)
            ending = await self._run_command(watcher, clocks)
        if ending == "alarm":
            assert watcher.alarm
            raise watcher.alarm
        if ending == "idle" or ending == "total":
            raise self._timeout_error(ending, watcher)
        self._check_ending(None if ending == "completion" else ending, stdout, stderr)
        answer = stdout.trimmed if is_plain_text else self._transcript.answer
        if plan.provider.calls_a_model and isinstance(answer, str):
            self._refuse_written_tool_call(answer)
        self._report_signal()
        return answer

    def _write_launch_files(self) -> None:
        recorder = self._record.recorder
        for file, content in self._plan.launch.files.items():
            if file.exists():  # An earlier call has written this shared file, and may still be reading it.
                continue
            # One folder at a time, as `parents=True` would not make the outer ones private.
            missing = list(takewhile(lambda folder: not folder.exists(), file.parents))
            with recorder.writing():
                for folder in reversed(missing):
                    folder.mkdir(PRIVATE_FOLDER)
            recorder.write_masked(file, [content])

    async def _run_command(self, watcher: AgentWatcher, clocks: Clocks) -> Ending:
        try:
            ending = await self._context.spawner.run(self._plan.command, watcher, clocks)
            watcher.read_last_line()
            if isinstance(ending, int) or ending == "completion":
                watcher.read_afterwards()
            return ending
        except ProcessError as error:
            raise AgentError(f"{self._spec.agent} {error}") from None
        finally:
            watcher.close(self._take_usage_file())
            self._record.facts.session_id = self._transcript.session_id

    def _final_answer(self) -> str | None:
        if self._plan.provider.format and self._transcript.is_finished:
            return self._transcript.answer
        return None

    def _take_usage_file(self) -> bytes:
        """Reads and deletes the CLI's usage file, which is unmasked and so must not stay in the record."""
        file = self._plan.launch.usage_file
        if file is None:
            return b""
        return take_file(self._plan.files.on_host(file), MIB)

    def _check_ending(self, exit_code: int | None, stdout: Log, stderr: Log) -> None:
        """Raises the call's error, if it has one. A CLI that had finished and was then ended has no exit code."""
        agent = self._spec.agent
        transcript = self._transcript
        stream_format = self._plan.provider.format
        self._record.facts.exit_code = exit_code
        if transcript.own_limit:
            # A limit that came through `args` is not the run's budget, and fails the call like any other error.
            over_budget = self._context.spending.budget_error()
            if over_budget and transcript.own_limit.answer_is_whole and not transcript.pending:
                return
            if over_budget:
                raise over_budget
        has_answer = bool(transcript.answer.strip()) if stream_format else not stdout.is_blank
        reason = why_call_failed(transcript, stream_format is not None, exit_code, has_answer)
        if reason:
            last_lines = stdout.last_lines(_STDOUT_LINES, _STDOUT_BYTES)
            raise agent_error(
                f"{agent} {reason}", transcript, stream_format, exit_code, stderr=stderr.two_ends(), stdout=last_lines
            )
        resume = self._plan.call.resume
        if resume and stream_format and transcript.session_id is None:
            raise AgentError(f"{agent} did not say that it resumed the session {resume.session_id}")
        if exit_code is None:
            waited = format_duration(limit(self._spec.completion_timeout))
            self._record.warn(
                f"{agent} had finished but did not exit (completion_timeout is {waited}), so it was ended"
            )

    def _timeout_error(self, clock: Clock, watcher: AgentWatcher) -> Failure:
        transcript = self._transcript
        seen = watcher.last_seen
        if transcript.missed_signal:
            seen += f"; its completion signal did not count, as {transcript.missed_signal}"
        seconds = self._spec.idle_timeout if clock == "idle" else self._spec.timeout
        error = timeout_error(clock, str(self._spec.agent), seconds, seen)
        if transcript.error:
            error.info = replace(error.info, reported=transcript.error.message)
        if watcher.fault:
            error.info = replace(error.info, **watcher.fault.facts())
        return error

    def _refuse_written_tool_call(self, answer: str) -> None:
        if is_tool_call(answer, self._plan.prompt):
            raise AgentError(
                f"{self._spec.agent} gave no answer: its model wrote a tool call as text, so the tool did not run",
                detail=self._record.recorder.masker.clip(answer.strip(), _SHOWN_CHARACTERS),
                detail_source="result",
                hint="use a model that can call tools, and check the chat template or tool parser of its server",
            )

    def _report_signal(self) -> None:
        """Records whether the agent gave its completion signal, and warns of one that did not count."""
        facts = self._record.facts
        facts.completed = self._transcript.gave_signal
        reason = self._transcript.missed_signal
        if reason and self._plan.provider.calls_a_model:
            facts.missed_signal = reason
            self._record.warn(f"{self._spec.agent}'s completion signal did not count, as {reason}")


def _connection_hint(plan: CallPlan) -> str | None:
    """Names the address that the CLI's settings give, as most CLIs say only that they could not connect."""
    provider = plan.provider
    env = plan.call.env
    if provider.cli_home is None:
        return None
    settings = UserSettings(env, provider.cli_home(env), plan.call.model, lambda file: from_bytes(read_settings(file)))
    addresses = [_address(url) for url in provider.api_urls(settings)]
    named = " or ".join(dict.fromkeys(filter(None, addresses)))
    if not named:
        return None
    proxy = _address(env.get("https_proxy") or env.get("HTTPS_PROXY") or "")
    way = f"the proxy {proxy}" if proxy else "the network"
    return f"there is no connection to {named}; check the server, {way} and {provider.program}'s settings, then resume"


def _address(url: str) -> str | None:
    """A URL's host and port, without its password, path and query, which may hold a key."""
    with suppress(ValueError):
        return urlsplit(url).netloc.rpartition("@")[2]
    return None
