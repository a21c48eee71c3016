"""codex keeps to its `permissions` through a sandbox of its own, which a container's engine may forbid.

It would then be paid for a call in which it can neither run a command nor edit. Nothing else can keep its limits, as
its commands must not have the network that it needs itself. So such a call is refused.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from sandrun.errors import SandboxError
from sandrun.process.spawn import Command, ProcessError, Spawner, capture
from sandrun.sandbox.spec import Backend, Sandbox

if TYPE_CHECKING:
    from sandrun.nodes.agent.spec import AgentNode

_PROBE = ["codex", "sandbox", "--", "/bin/sh", "-c", ":"]
_PROBE_SECONDS = 60
_WITHOUT_ITS_SANDBOX = r"danger-full-access|--dangerously-bypass-approvals-and-sandbox|--yolo"

_faults: WeakKeyDictionary[Backend, str | None] = WeakKeyDictionary()


async def inner_sandbox_error(
    spec: "AgentNode", sandbox: Sandbox, declared: Mapping[str, str], spawner: Spawner
) -> SandboxError | None:
    """Each container of a run is asked once."""
    is_needed = spec.permissions != "full" and not re.search(_WITHOUT_ITS_SANDBOX, " ".join(spec.args))
    if spec.agent != "codex" or sandbox.backend.system or not is_needed:
        return None
    if sandbox.backend not in _faults:
        with suppress(ProcessError, SandboxError):  # The call itself says what else is wrong.
            env = {**sandbox.variables, **declared}
            output = await capture(spawner, sandbox.wrap(Command(_PROBE, Path("/"), env)), _PROBE_SECONDS)
            said = re.search(r"bwrap: .*", output.reason) if output.code != 0 else None
            _faults[sandbox.backend] = said and said[0]
    if not (fault := _faults.get(sandbox.backend)):
        return None
    return SandboxError(
        f"codex's own sandbox cannot start in this container, so it cannot work with `permissions: {spec.permissions}`",
        detail=fault,
        hint="set `permissions: full`, so that the container is its sandbox, or use Podman or bubblewrap",
        retryable=False,
    )
