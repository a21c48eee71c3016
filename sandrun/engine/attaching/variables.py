"""The variables that a workflow declared for a call. The record has them all, but for secrets and the paths of URLs."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from sandrun.engine.attaching.recorded_call import RecordedCall
from sandrun.engine.planning.preflight import load_checked
from sandrun.engine.planning.secrets import add_declared_secrets, add_env_secrets
from sandrun.engine.resuming.definitions import Definitions
from sandrun.engine.scope import FileScope, Scope
from sandrun.errors import Refusal, TemplateError, UsageError
from sandrun.masking import Masker, MissingSecret
from sandrun.nodes.urls import origin_if_url, origin_of
from sandrun.records.state import RunState
from sandrun.records.store import RunFolder
from sandrun.workflow.options import Overrides


def declared_variables(
    call: RecordedCall, run: RunFolder, state: RunState, env: Mapping[str, str], masker: Masker
) -> dict[str, str]:
    """What the record lacks comes from the workflow file as it is now, or else from `env`. Raises UsageError."""
    from_file = cache(lambda: _as_the_file_says(call, run, state, env, masker))

    def restored(name: str, recorded: str) -> str | None:
        if is_cut := recorded == f"{origin_of(recorded)}/...":
            from_file()  # The host may be a secret that only the file makes known.
        with suppress(MissingSecret):
            recorded = str(masker.unmask(recorded))
            if not is_cut:
                return recorded
        values = (each for each in (from_file().get(name), env.get(name)) if each is not None)
        # An edit must not send the conversation to another host.
        return next((each for each in values if not is_cut or origin_if_url(each) == recorded), None)

    variables = {name: restored(name, recorded) for name, recorded in call.env.items()}
    if missing := [f"{name} ({call.env[name]})" for name, value in variables.items() if value is None]:
        raise UsageError(
            f"`{call.path}` had variables that the record does not keep and the workflow file does not give: "
            f"{', '.join(missing)}; set them in the environment of `sandrun attach`"
        )
    return {name: value for name, value in variables.items() if value is not None}


def _as_the_file_says(
    call: RecordedCall, run: RunFolder, state: RunState, env: Mapping[str, str], masker: Masker
) -> Mapping[str, str]:
    """Those that read only the environment, the run and its recorded inputs."""
    file, started = Path(state.created.file), state.attempts[-1].started
    try:
        loaded = load_checked(file, Overrides(), is_to_run=False) if file.is_file() else None
    except Refusal:
        return {}
    if loaded is None or call.node not in loaded.graph.nodes:
        return {}
    add_env_secrets(masker, loaded, env)
    inputs = {name: each.default for name, each in loaded.workflow.inputs.items() if each.default is not None}
    for name in started.secret_inputs:
        inputs.pop(name, None)
    for name, value in started.inputs.items():
        inputs.pop(name, None)
        with suppress(MissingSecret):
            inputs[name] = masker.unmask(value)
    names = {"id": run.id, "attempt": started.attempt, "artifacts": str(run.artifacts)}
    scope = Scope(FileScope(loaded, inputs, Definitions(loaded)), Path(state.created.directory), env, names)
    scope = _with_rendered(scope, loaded.workflow.env)
    add_declared_secrets(masker, scope)
    for node in loaded.graph.nodes[call.node].lineage[1:]:
        scope = _with_rendered(scope, node.spec.env)
        if node.used:
            used = scope.file.loaded.used[node.name]
            scope = Scope(FileScope(used, {}, scope.file.definitions), scope.cwd, env, names, scope.env)
            scope = _with_rendered(scope, used.workflow.env)
    return scope.env


def _with_rendered(scope: Scope, sources: Mapping[str, str]) -> Scope:
    """A variable that cannot be rendered here does not keep its value from further out."""
    variables = {name: value for name, value in scope.env.items() if name not in sources}
    for name, source in sources.items():
        with suppress(TemplateError):
            variables[name] = scope.renderer().text(source, name)
    return Scope(scope.file, scope.cwd, scope.outer_env, scope.run_names, variables)
