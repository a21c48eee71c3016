"""Notices an agent that goes in circles: the same tool calls with the same results, and nothing new in between."""

from collections import defaultdict

from sandrun.providers.stream import ToolCall, ToolResult

DEFAULT_REPEATS = 20
_LONGEST_CIRCLE = 10


class ToolHistory:
    """The running and the latest tool calls of one agent call.

    A step is a tool call together with its result. One that is not among the latest few is progress, and starts all
    counts anew. The order of the steps does not matter, since calls that run at once end in any order.
    """

    def __init__(self) -> None:
        self._running: dict[str, ToolCall] = {}
        self._counts: dict[str | None, dict[int, int]] = defaultdict(dict)
        """For the agent and each subagent, how often each of its latest steps has come since its last progress."""

    def begin(self, call: ToolCall) -> None:
        self._running[str(call.id)] = call

    def running(self, call_id: object) -> ToolCall | None:
        return self._running.get(str(call_id))

    def end(self, result: ToolResult) -> int:
        """Returns how often this step has now come with no progress in between."""
        call = self._running.pop(str(result.id), None)
        if call is None:
            return 0
        counts = self._counts[call.subagent]
        if result.text is None:
            counts.clear()  # The stream leaves the result out, so it may be a new one.
            return 0
        step = hash((call.name, repr(call.arguments), result.text, result.has_failed))
        if step not in counts:
            latest = list(counts)[1 - _LONGEST_CIRCLE :]
            counts = self._counts[call.subagent] = dict.fromkeys(latest, 0)
        counts[step] = counts.pop(step, 0) + 1
        return counts[step]
