"""Puts an agent's call into its sandbox, with its login and a place for its sessions."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from sandrun.disk import PRIVATE_FOLDER, make_ignored_folder
from sandrun.errors import AgentError
from sandrun.logins.keeping import COPIES_FOLDER, POLL_SECONDS, POLL_SECONDS_IF_DUE, SHOWN, LoginCopy, recover_copies
from sandrun.logins.tokens import due_tokens, read_login, tokens_in
from sandrun.logins.turns import in_turn
from sandrun.nodes.contexts import PrepareContext, RunContext
from sandrun.nodes.leaf import Action
from sandrun.process.spawn import Command
from sandrun.providers.base import Provider
from sandrun.providers.cli_home import CliHome
from sandrun.sandbox.spec import Mount, Sandbox, ShownLogin, bind_mounts, tmpfs
from sandrun.workflow.hosts import CERTIFICATE_VARIABLES

_REACHING_THE_API = ("*_PROXY", "*_proxy", *CERTIFICATE_VARIABLES)
_SHORTEST_TOKEN = 8
# OpenCode knows no model of a provider that it has no login for.
_WITHOUT_A_LOGIN = r"Not logged in|No authentication information|Model (not found|unavailable)"


def in_sandbox(context: PrepareContext, provider: Provider, model: str | None = None) -> PrepareContext:
    """The context as the CLI will see it."""
    assert context.sandbox
    # The CLI's own files get a folder apart from the logs, which it must not be able to change.
    folder = context.folder / "cli"
    folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    sandbox = context.sandbox.plus(bind_mounts(folder, writable=True))
    seen = with_login(replace(context, sandbox=sandbox, folder=folder), provider, model)
    if provider.cli_home is None:
        return seen
    assert seen.sandbox
    return replace(seen, sandbox=_with_login_files(seen.sandbox, provider.cli_home(context.env), model, context))


def with_login(context: PrepareContext, provider: Provider, model: str | None = None) -> PrepareContext:
    """Enough to ask for a version. A link left in the call's folder would redirect the files that are written there."""
    sandbox = context.sandbox
    assert sandbox
    if provider.cli_home:
        store = context.sessions / provider.program
        store.mkdir(PRIVATE_FOLDER, exist_ok=True)
        cli_home = provider.cli_home(context.env)
        if sandbox.hosts is not None:
            from sandrun.nodes.agent.api_access import with_api_hosts

            sandbox = with_api_hosts(sandbox, provider.program, cli_home, context.env, model)
        sandbox = _with_cli_home(sandbox, cli_home, context.env, store)
    return replace(context, sandbox=sandbox, env={**sandbox.variables, **context.declared})


def on_the_host(command: Command, context: PrepareContext, provider: Provider, model: str | None) -> Command:
    """A call without a sandbox shares the login with those that have one, so it takes its turn too."""
    if provider.cli_home is None:
        return command
    return in_turn(command, provider.cli_home(context.env), model, _copies(context))


def with_login_hint(action: Action, sandbox: Sandbox | None) -> Action:
    """To log in again, as a refused call is usually told to, would not help where the sandbox cannot see the login."""
    if not (sandbox and sandbox.login_hint):
        return action

    async def perform(context: RunContext) -> Any:
        try:
            return await action.perform(context)
        except AgentError as error:
            if error.info.kind == "auth" or re.search(_WITHOUT_A_LOGIN, error.info.detail or ""):
                error.info = replace(error.info, hint="\n".join(filter(None, [sandbox.login_hint, error.info.hint])))
            raise

    return replace(action, perform=perform)


def _with_cli_home(sandbox: Sandbox, cli_home: CliHome, env: Mapping[str, str], store: Path) -> Sandbox:
    """The user's own sessions stay hidden: the CLI keeps this run's in `store`."""
    patterns = (*cli_home.variables, *_REACHING_THE_API)
    variables = {name: value for name, value in env.items() if any(fnmatchcase(name, each) for each in patterns)}
    certificates = [Path(variables[name]) for name in CERTIFICATE_VARIABLES if variables.get(name, "").startswith("/")]
    mounts = [tmpfs(cli_home.folder), Mount(cli_home.sessions, store, writable=True)]
    return sandbox.plus([*mounts, *bind_mounts(*cli_home.settings, *certificates)], variables)


def _copies(context: PrepareContext) -> Path:
    return context.sessions.parent.parent / COPIES_FOLDER


def _with_login_files(sandbox: Sandbox, cli_home: CliHome, model: str | None, context: PrepareContext) -> Sandbox:
    files = [file for file in cli_home.logins if file.is_file() and os.access(file, os.R_OK)]
    if not files:
        hint = (
            f"if it is logged in outside, the sandbox cannot see that login, as in a keyring; {cli_home.login_advice}"
        )
        return replace(sandbox, login_hint=hint)
    copies = _copies(context)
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
    """The agent can read its login, and what its tools print is recorded."""

    def mask_all() -> float:
        logins = list(map(read_login, files))
        for token in (token for login in logins for token in tokens_in(login)):
            if len(token) >= _SHORTEST_TOKEN:
                mask(token)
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
