"""Puts an agent's call into its sandbox, with its login and a place for its sessions."""

from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from sandrun.nodes.contexts import PrepareContext
from sandrun.providers.base import Belongings, Provider
from sandrun.records.files import PRIVATE_FOLDER
from sandrun.sandbox.spec import Mount, Sandbox, scratch, shown

_REACHING_THE_API = ("*_PROXY", "*_proxy", "SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS")


def in_sandbox(context: PrepareContext, provider: Provider) -> PrepareContext:
    """The setting as the CLI will see it."""
    assert context.sandbox
    # The CLI's own files get a folder apart from the logs, which it must not be able to change.
    folder = context.folder / "cli"
    folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    sandbox = context.sandbox.plus(shown(folder, writable=True))
    if provider.belongings:
        store = context.sessions / provider.program
        store.mkdir(PRIVATE_FOLDER, exist_ok=True)
        sandbox = _with_belongings(sandbox, provider.belongings(context.env), context.env, store)
    return replace(context, sandbox=sandbox, folder=folder, env={**sandbox.variables, **context.declared})


def _with_belongings(sandbox: Sandbox, belongings: Belongings, env: Mapping[str, str], store: Path) -> Sandbox:
    """The user's own sessions stay hidden: the CLI keeps this run's in `store`."""
    patterns = (*belongings.variables, *_REACHING_THE_API)
    variables = {name: value for name, value in env.items() if any(fnmatchcase(name, each) for each in patterns)}
    certificates = [Path(variables[name]) for name in _REACHING_THE_API[2:] if variables.get(name, "").startswith("/")]
    mounts = [scratch(belongings.folder), Mount(belongings.sessions, store, writable=True)]
    mounts += shown(*belongings.settings, *certificates) + shown(*belongings.logins, writable=True)
    return sandbox.plus(mounts, variables)
