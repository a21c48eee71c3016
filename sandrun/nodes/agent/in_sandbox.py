"""Puts an agent's call into its sandbox, with its settings, its login, its API's hosts and a place for its sessions.

The rest of the agent node loads this module only for a call that has a sandbox.
"""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

from sandrun.disk import PRIVATE_FOLDER, make_ignored_folder
from sandrun.errors import AgentError, SandboxError
from sandrun.git.layout import repository_of
from sandrun.logins import COPIES_FOLDER, in_turn
from sandrun.logins.keeping import POLL_SECONDS, POLL_SECONDS_IF_DUE, SHOWN, LoginCopy, recover_copies
from sandrun.logins.tokens import due_tokens, read_login, secrets_in
from sandrun.nodes.agent.call import action_of
from sandrun.nodes.agent.cli_version import as_installed
from sandrun.nodes.agent.keys import AgentKeys
from sandrun.nodes.agent.plan import plan_call, render_model, render_prompt
from sandrun.nodes.leaf import Action, PrepareContext, RunContext
from sandrun.process.spawn import Command, ProcessError, Spawner, capture
from sandrun.providers.base import Provider
from sandrun.providers.cli_home import CliHome, UserSettings
from sandrun.providers.registry import CLIS
from sandrun.sandbox.programs import with_program
from sandrun.sandbox.sessions import update_masked_copies
from sandrun.sandbox.spec import Backend, Mount, Sandbox, ShownLogin, bind_mounts, home, tmpfs
from sandrun.workflow.hosts import CERTIFICATE_VARIABLES, parse_host

_REACHING_THE_API = ("*_PROXY", "*_proxy", *CERTIFICATE_VARIABLES)
# OpenCode knows no model of a provider that it has no login for.
_WITHOUT_A_LOGIN = r"Not logged in|No authentication information|Model (not found|unavailable)"
_PROBE_SECONDS = 60

_inner_sandbox_faults: WeakKeyDictionary[Backend, str | None] = WeakKeyDictionary()


async def prepare_to_run(spec: AgentKeys, context: PrepareContext, provider: Provider, spawner: Spawner) -> Action:
    """Prepares a call for the version of the CLI that the sandbox has. Raises UnsupportedVersion."""
    assert context.sandbox
    seen = _with_settings(context, provider) if provider.for_version else context
    provider = await as_installed(provider, seen.cwd, seen.env, spawner, seen.sandbox)
    refusal = await inner_sandbox_error(spec, context.sandbox, context.declared, spawner)
    if refusal:
        raise refusal
    return prepare_call(spec, context, provider)


def prepare_call(spec: AgentKeys, context: PrepareContext, provider: Provider) -> Action:
    prompt = render_prompt(spec, context, provider)
    seen = in_sandbox(context, provider, render_model(spec, context))
    assert seen.sandbox
    plan = plan_call(spec, seen, provider, prompt)
    sandbox, command = with_program(seen.sandbox, plan.command)
    action = action_of(plan._replace(command=sandbox.wrap(command)))
    if provider.cli_home:
        action = _with_masked_session(action, context.run_folder.sessions, provider.program)
    if seen.sandbox.login_hint:
        return _with_login_hint(action, seen.sandbox.login_hint)
    return action


def in_sandbox(context: PrepareContext, provider: Provider, model: str | None = None) -> PrepareContext:
    """Returns the context with all that the CLI needs in its sandbox: a folder to write to, settings and a login."""
    assert context.sandbox
    # The CLI's own files get a folder apart from the logs, which it must not be able to change.
    folder = context.folder / "cli"
    folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    sandbox = context.sandbox.plus(bind_mounts(folder, writable=True))
    seen = _with_settings(replace(context, sandbox=sandbox, folder=folder), provider, model)
    if provider.cli_home is None:
        return seen
    assert seen.sandbox
    return replace(seen, sandbox=_with_login_files(seen.sandbox, provider.cli_home(context.env), model, context))


def _with_settings(context: PrepareContext, provider: Provider, model: str | None = None) -> PrepareContext:
    """The context with the CLI's settings but no login and no folder to write to, which is enough to ask a version.

    The call's folder stays hidden then, as a link left in it would redirect the files that are written there later.
    """
    sandbox = context.sandbox
    assert sandbox
    if provider.cli_home:
        store = context.run_folder.sessions / provider.program
        store.mkdir(PRIVATE_FOLDER, exist_ok=True)
        cli_home = provider.cli_home(context.env)
        if sandbox.hosts is not None:
            sandbox = with_api_hosts(sandbox, provider.program, cli_home, context.env, model)
        sandbox = _with_cli_home(sandbox, cli_home, context.env, store)
    return replace(context, sandbox=sandbox, env={**sandbox.variables, **context.declared})


def _with_cli_home(sandbox: Sandbox, cli_home: CliHome, env: Mapping[str, str], store: Path) -> Sandbox:
    """Shows the CLI its settings and variables. The user's own sessions stay hidden, and this run's go in `store`."""
    patterns = (*cli_home.variables, *_REACHING_THE_API)
    variables = {name: value for name, value in env.items() if any(fnmatchcase(name, each) for each in patterns)}
    certificates = [Path(variables[name]) for name in CERTIFICATE_VARIABLES if variables.get(name, "").startswith("/")]
    mounts = [tmpfs(cli_home.folder), Mount(cli_home.sessions, store, writable=True)]
    return sandbox.plus([*mounts, *bind_mounts(*cli_home.settings, *certificates)], variables)


def with_api_hosts(
    sandbox: Sandbox, program: str, cli_home: CliHome, env: Mapping[str, str], model: str | None
) -> Sandbox:
    """Adds the hosts of a CLI's own API to those that its sandbox may reach."""
    urls = CLIS[program].api_urls(UserSettings(env, cli_home, model, partial(_read_if_trusted, sandbox)))
    return replace(sandbox, hosts=tuple(dict.fromkeys([*(sandbox.hosts or ()), *_hosts_in(urls)])))


def _hosts_in(urls: list[str]) -> Iterator[str]:
    for url in urls:
        with suppress(ValueError):  # The CLI will say what is wrong with it.
            parts = urlsplit(url)
            default_port = 80 if parts.scheme == "http" else 443
            yield str(parse_host(parts.netloc.rpartition("@")[2], default_port))


def _read_if_trusted(sandbox: Sandbox, file: Path) -> str:
    """A file's text, unless it lies where the sandbox can write, or in the repository that its work is merged into."""
    sources = [(mount.source.resolve(), mount.writable) for mount in sandbox.mounts if mount.source]
    with suppress(OSError, ValueError, RuntimeError):
        # A link on the way could be pointed elsewhere, so each step counts.
        for place in {step.resolve() for step in (file, *file.parents)}:
            if any(is_writable and place.is_relative_to(source) for source, is_writable in sources):
                return ""
            folder = place if place.is_dir() else place.parent
            tree = Path(repository_of(folder) or "/")
            is_its_repository = any(source.is_relative_to(tree / ".git") for source, _ in sources)
            if is_its_repository and not home().is_relative_to(tree):
                return ""
        if file.is_file():
            return file.read_text()
    return ""


def _with_login_files(sandbox: Sandbox, cli_home: CliHome, model: str | None, context: PrepareContext) -> Sandbox:
    """Shows the CLI a copy of its login, which is kept in step with the user's own."""
    files = [file for file in cli_home.logins if file.is_file() and os.access(file, os.R_OK)]
    if not files:
        hint = (
            f"if it is logged in outside, the sandbox cannot see that login, as in a keyring; {cli_home.login_advice}"
        )
        return replace(sandbox, login_hint=hint)
    copies = context.run_folder.home / COPIES_FOLDER
    make_ignored_folder(copies)
    recover_copies(copies)
    folder = copies / os.urandom(8).hex()
    mounts = [Mount(file, folder / SHOWN / file.name, writable=True) for file in files]
    if files[0].parent == cli_home.folder:
        mounts = [Mount(cli_home.folder, folder / SHOWN, writable=True)]
    entries = cli_home.subscriptions_for(model)
    lock = cli_home.renewal_lock and str(cli_home.renewal_lock)

    def keep_in_step(command: Command) -> Command:
        command = command.accompanied_by(LoginCopy, str(folder), list(map(str, files)), entries, lock)
        if sandbox.on_secret:
            command = command.beside_also(partial(_masking_tokens, files, entries, sandbox.on_secret))
        return in_turn(command, cli_home, model, copies)

    return replace(sandbox, login=ShownLogin(mounts, keep_in_step))


@asynccontextmanager
async def _masking_tokens(files: list[Path], entries: list[str], mask: Callable[[str], None]) -> AsyncIterator[None]:
    """Masks the login's tokens as they are renewed. The agent can read them, and what its tools print is recorded."""

    def mask_all() -> float:
        logins = list(map(read_login, files))
        for login in logins:
            for secret in secrets_in(login):
                mask(secret)
        return POLL_SECONDS_IF_DUE if due_tokens(logins[0], entries) else POLL_SECONDS

    async def follow_renewals(pause: float) -> None:
        while True:
            await asyncio.sleep(pause)
            pause = mask_all()

    following = asyncio.create_task(follow_renewals(mask_all()))
    try:
        yield
    finally:
        following.cancel()
        mask_all()


def _with_masked_session(action: Action, sessions: Path, cli: str) -> Action:
    """Returns the action, extended to update the masked copy of its session however it ends."""

    async def perform(context: RunContext) -> Any:
        record = context.record
        try:
            return await action.perform(context)
        finally:
            if record.facts.session_id:
                with record.recorder.writing():
                    update_masked_copies(sessions, cli, record.facts.session_id, record.recorder.masker)

    return replace(action, perform=perform)


def _with_login_hint(action: Action, hint: str) -> Action:
    """Returns the action, extended to add `hint` to an error about the login.

    The usual advice is to log in again, which would not help where the sandbox cannot see the login.
    """

    async def perform(context: RunContext) -> Any:
        try:
            return await action.perform(context)
        except AgentError as error:
            if error.info.kind == "auth" or re.search(_WITHOUT_A_LOGIN, error.info.detail or ""):
                error.add_hint(hint)
            raise

    return replace(action, perform=perform)


async def inner_sandbox_error(
    spec: AgentKeys, sandbox: Sandbox, declared: Mapping[str, str], spawner: Spawner
) -> SandboxError | None:
    """Returns an error if the CLI enforces `permissions` with a sandbox of its own, which the container forbids.

    The CLI would be paid for a call in which it can neither run a command nor edit. The container cannot enforce them
    instead, as the CLI needs the network that its commands must not have. Each container of a run is asked once.
    """
    if sandbox.backend.system or spec.agent not in CLIS:
        return None
    probe = CLIS[str(spec.agent)].inner_sandbox_probe(spec.permissions, spec.args)
    if probe is None:
        return None
    if sandbox.backend not in _inner_sandbox_faults:
        with suppress(ProcessError, SandboxError):  # The call itself says what else is wrong.
            command = Command(probe, Path("/"), {**sandbox.variables, **declared})
            output = await capture(spawner, sandbox.wrap(command), _PROBE_SECONDS)
            complaint = re.search(r"bwrap: .*", output.reason)
            _inner_sandbox_faults[sandbox.backend] = None
            if complaint and output.code != 0:
                _inner_sandbox_faults[sandbox.backend] = complaint[0]
    fault = _inner_sandbox_faults.get(sandbox.backend)
    if not fault:
        return None
    return SandboxError(
        f"{spec.agent}'s own sandbox cannot start in this container, "
        f"so it cannot work with `permissions: {spec.permissions}`",
        detail=fault,
        hint="set `permissions: full`, so that the container is its sandbox, or use Podman or bubblewrap",
        retryable=False,
    )
