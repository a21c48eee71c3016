"""Records the hosts that a sandbox's proxy refuses, and names them in a failure that follows."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from sandrun.errors import Failure
from sandrun.events import HostBlocked
from sandrun.records.recorder import Recorder
from sandrun.sandbox.spec import Sandbox
from sandrun.text import some

_MOST_RECORDED = 20


class BlockedHosts:
    def __init__(self, recorder: Recorder, name: str) -> None:
        self._recorder, self._name = recorder, name
        self._hosts: list[str] = []

    def watch(self, sandbox: Sandbox) -> Sandbox:
        return replace(sandbox, on_blocked=self._record)

    def _record(self, host: str, reason: str) -> None:
        if host not in self._hosts and len(self._hosts) < _MOST_RECORDED:
            self._hosts.append(host)
            self._recorder.emit(HostBlocked(host=host, reason=reason, by=self._name))

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """The advice comes first: a CLI takes the proxy's 403 for a bad key, which its own hint then blames."""
        try:
            yield
        except Failure as failure:
            if self._hosts:
                advice = f"the sandbox blocked {some(self._hosts)}; add what is needed to `sandbox.network`"
                failure.info = replace(failure.info, hint="\n".join(filter(None, [advice, failure.info.hint])))
            raise
