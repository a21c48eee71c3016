"""Puts an agent's call into its sandbox, with its login and a place for its sessions."""

from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from sandrun.disk import PRIVATE_FOLDER
from sandrun.nodes.contexts import PrepareContext
from sandrun.providers.base import Provider
from sandrun.providers.cli_home import CliHome
from sandrun.sandbox.spec import Mount, Sandbox, bind_mounts, tmpfs
from sandrun.workflow.hosts import CERTIFICATE_VARIABLES

_REACHING_THE_API = ("*_PROXY", "*_proxy", *CERTIFICATE_VARIABLES)


def in_sandbox(context: PrepareContext, provider: Provider, model: str | None = None) -> PrepareContext:
    """The context as the CLI will see it."""
    assert context.sandbox
    # The CLI's own files get a folder apart from the logs, which it must not be able to change.
    folder = context.folder / "cli"
    folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    sandbox = context.sandbox.plus(bind_mounts(folder, writable=True))
    return with_login(replace(context, sandbox=sandbox, folder=folder), provider, model)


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


def _with_cli_home(sandbox: Sandbox, cli_home: CliHome, env: Mapping[str, str], store: Path) -> Sandbox:
    """The user's own sessions stay hidden: the CLI keeps this run's in `store`."""
    patterns = (*cli_home.variables, *_REACHING_THE_API)
    variables = {name: value for name, value in env.items() if any(fnmatchcase(name, each) for each in patterns)}
    certificates = [Path(variables[name]) for name in CERTIFICATE_VARIABLES if variables.get(name, "").startswith("/")]
    mounts = [tmpfs(cli_home.folder), Mount(cli_home.sessions, store, writable=True)]
    mounts += bind_mounts(*cli_home.settings, *certificates) + bind_mounts(*cli_home.logins, writable=True)
    return sandbox.plus(mounts, variables)
