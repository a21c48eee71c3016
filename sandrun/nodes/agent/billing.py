"""Who pays for one call and what it has used: its credential, its CLI's version, and its tokens and dollars."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from fnmatch import fnmatchcase

from sandrun.events import CliIdentified, Usage, UsageReported
from sandrun.nodes.contexts import RunContext
from sandrun.providers import stream
from sandrun.providers.base import Provider
from sandrun.providers.transcript import Transcript

BILLED_EVENTS = {stream.Spent, stream.SessionTotal, stream.NotionalPrice, stream.Credential, stream.CliVersion}
"""The stream events that are for `Billing.take`."""


def is_free(agent: str, model: str | None, free_models: Iterable[str]) -> bool:
    """A call that names no model goes by its agent's name."""
    name = model or agent
    return any(name == entry or fnmatchcase(name, entry) for entry in free_models)


class Billing:
    def __init__(
        self, provider: Provider, transcript: Transcript, context: RunContext, declared_variables: Collection[str]
    ) -> None:
        self._provider, self._transcript, self._context = provider, transcript, context
        self._declared_variables = declared_variables
        self.version = provider.version
        self._credential: stream.Credential | None = None
        self._has_notional_price = False
        self._identity: tuple[object, ...] = (None, None, None)
        self._reported = Usage()

    def take(self, events: Iterable[stream.StreamEvent]) -> None:
        has_spent = False
        for event in events:
            match event:
                case stream.Spent() | stream.SessionTotal():
                    self._transcript.take(event)
                    has_spent = True
                case stream.NotionalPrice():
                    self._has_notional_price = True
                case stream.Credential():
                    self._credential = event
                case stream.CliVersion():
                    self.version = event.version
        self._identify()
        if has_spent:
            self._report(self._usage())

    def close(self, has_begun: bool) -> None:
        """`has_begun` says whether the CLI may have called its model."""
        self._identify()
        transcript, usage = self._transcript, self._usage()
        if not transcript.has_reported_usage:
            if not has_begun or transcript.retry or transcript.error or transcript.fault:
                return  # A call that only ever met errors has used nothing.
            if not self._provider.is_free:
                usage = Usage(at_least=True, unreported_calls=1)
        if usage != self._reported:
            self._report(usage)

    def _usage(self) -> Usage:
        transcript, usage = self._transcript, self._transcript.usage
        # If this report turns out to be the last, the call was cut off with a request under way.
        if self._provider.format and (not transcript.has_final_event or transcript.pending):
            usage = replace(usage, at_least=True)
        if self._provider.is_free:
            return replace(usage, usd=0.0, usd_at_least=0)
        if self._has_notional_price or (self._credential and self._credential.kind == "login"):
            return replace(usage, notional_usd=usage.known_usd)
        return usage

    def _report(self, usage: Usage) -> None:
        context, stream_format = self._context, self._provider.format
        self._reported, context.used = usage, context.used_before + usage
        context.recorder.emit(
            UsageReported(
                **context.identity,
                usage=context.used,
                session_id=self._transcript.session_id,
                session_total=self._transcript.session_total,
                price_follows=bool(stream_format and stream_format.prices_at_end),
            )
        )

    def _identify(self) -> None:
        credential = self._credential
        kind, source = (credential.kind, credential.source) if credential else (None, None)
        if (self.version, kind, source) == self._identity:
            return
        self._identity = (self.version, kind, source)
        context, provider = self._context, self._provider
        context.recorder.emit(
            CliIdentified(**context.identity, version=self.version, credential=kind, credential_source=source)
        )
        # A key that the workflow itself sets is no stray one.
        if credential and credential.overrides_login and source not in self._declared_variables:
            context.warn_once(
                f"{provider.program} bills the API key in {source}, not your login; "
                "unset it to use the login, or set it in the workflow's `env` if you mean to use the key"
            )
        if self.version and provider.tested and _major(self.version) > _major(provider.tested):
            context.warn_once(
                f"{provider.program} {self.version} is a newer major version than the tested {provider.tested}, "
                f"so its permissions and its stream may differ; if it misbehaves: {provider.install}@{provider.tested}"
            )


def _major(version: str) -> int:
    return int(version.partition(".")[0])
