import codecs
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from sandrun.cli.exits import SUCCEEDED, printing_result
from sandrun.cli.flags import PROMPT_INPUT, FileOrPromptArgument, PromptFlags, ResumeFlag, RunFlags, with_run_flags
from sandrun.cli.harness_signals import catching_signals, suspend_child_too
from sandrun.cli.run import run
from sandrun.cli.standing import BackoffOption, MaxBackoffOption, MaxWaitOption, StoredRecords, make_policy
from sandrun.cli.stoppable import Stoppable
from sandrun.errors import ErrorInfo, UsageError
from sandrun.harness.loop import Commands, Harness
from sandrun.harness.pausing import Sleeper
from sandrun.harness.policy import Retries
from sandrun.records.store import Store
from sandrun.report.github import report_result
from sandrun.report.result import put_json, put_run_output, refusal_json
from sandrun.report.terminal import can_draw, on_github_actions, put


@with_run_flags
def retry(
    file: FileOrPromptArgument = None,
    *,
    task: PromptFlags,
    resume: ResumeFlag = False,
    max_retries: Annotated[
        int | None,
        Option(min=0, metavar="N", help="Attempts after the first; 3, and 5 in each outage. A known limit uses none."),
    ] = None,
    backoff: BackoffOption = None,
    max_backoff: MaxBackoffOption = None,
    max_wait: MaxWaitOption = None,
    flags: RunFlags,
) -> int:
    """Run a workflow or a single task, and resume it after each failure.

    \b
    Examples:
      sandrun retry fix.yaml --max-retries 5 --backoff 30s
      sandrun retry backlog.yaml --max-wait 10h
      git diff | sandrun retry -p "Review this change" -i diff=@-
    """
    if flags.dry_run:
        return run(file=file, resume=resume, **vars(task), **vars(flags))
    task.require_to_suit(file)
    if str(flags.events) in ("/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"):
        raise UsageError("--events: `retry` reads each attempt's result from stdout, so use /dev/stderr or a file")
    policy = make_policy(backoff, max_backoff, max_wait, flags.quiet)
    sleeper = Sleeper("retry", flags.quiet, flags.plain, flags.heartbeat)
    harness = Harness(policy, Retries(max_retries), sleeper, StoredRecords(flags.force), keeps_json=flags.json)
    for_runner = replace(flags, json=False, plain=flags.plain or not can_draw())
    if any(each.partition("=")[2] == "@-" for each in flags.input or ()):
        harness.keep_stdin()
    harness.begin(_commands(file, task, for_runner, resume))
    suspend_child_too(harness.pass_on)
    stoppable = Stoppable(lambda: sleeper.received, harness.wake_child)
    harness.follow_run_id(lambda run_id: stoppable.attend(Store().folder(run_id)))
    with catching_signals(sleeper, harness.pass_on):
        last = harness.run()
    if sleeper.received:
        last = replace(last, returncode=-sleeper.received)
    result = last.result or _lost_result(last.returncode)
    if on_github_actions():
        report_result(result)
    with printing_result(last.returncode):
        if flags.json and last.result:
            put(codecs.iterdecode(harness.printed.chunks(), "utf-8", "surrogateescape"))
        elif flags.json:
            put_json(result)
        elif last.result and last.returncode == SUCCEEDED:
            _put_output(last.result["run_id"])
    return last.returncode


def _commands(file: Path | None, task: PromptFlags, flags: RunFlags, resume: bool) -> Commands:
    commands = Commands(first=[*flags.as_arguments(), *task.as_arguments()], later=flags.as_arguments())
    if resume:
        commands.first.append("--resume")
    if task.prompt:  # The record lacks a prompt that holds a secret, as it does any such input.
        text = re.sub("^@", "@@", task.prompt[0])
        commands.later.append(f"--input={PROMPT_INPUT}={text}")
    else:
        commands.first.extend(["--", str(file)])
    return commands


def _put_output(run_id: str) -> None:
    """From the record, as `run` does."""
    folder = Store().folder(run_id)
    put_run_output(folder.read(), folder.path)


def _lost_result(returncode: int) -> dict[str, Any]:
    how = f"was ended by signal {-returncode}" if returncode < 0 else f"exited with code {returncode}"
    return refusal_json(ErrorInfo("InternalError", f"the runner {how} before it gave a result"), "crashed")
