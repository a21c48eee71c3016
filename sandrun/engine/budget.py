"""`budget`: what a run's agent calls have cost, and whether it can afford another."""

from sandrun.errors import RAISE_THE_BUDGET, BudgetError
from sandrun.event_values import Usage
from sandrun.events import AttemptStarted, BranchStarted, Event, NodeFinished, UsageReported
from sandrun.workflow.options import Budget

# Dollars a million tokens, charged to the budget for a call whose model has no price, or that was cut off.
CEILING_INPUT = 15.0
CEILING_CACHED = 1.5
CEILING_OUTPUT = 75.0


class Ledger:
    """What a run has spent in all its attempts. A call reports running totals, so it is booked only when it ends."""

    def __init__(self) -> None:
        self.session_totals: dict[str, Usage] = {}
        """The last running total that a CLI gave for each session, by the session's id."""
        self._in_flight: dict[str, UsageReported] = {}
        self._tokens = 0
        self._usd = 0.0
        self._has_estimate = False
        self._unmetered: str | None = None
        """A node of this attempt whose call succeeded and reported no usage."""

    def apply(self, event: Event) -> None:
        match event:
            case UsageReported():
                self._in_flight[event.path] = event
                if event.session_id:
                    self.session_totals[event.session_id] = event.session_total
            case NodeFinished():
                usage = self._book(event.path)
                if usage.unreported_calls and event.status == "succeeded":
                    self._unmetered = event.name
            case BranchStarted():
                self._book(event.path)
            case AttemptStarted():
                self._unmetered = None
                for path in list(self._in_flight):
                    self._book(path)

    def _book(self, path: str) -> Usage:
        if path not in self._in_flight:
            return Usage()
        usage = self._in_flight.pop(path).usage
        self._tokens += usage.tokens
        self._usd += _charge(usage)
        self._has_estimate |= usage.unpriced
        return usage

    def overspend(self, budget: Budget | None) -> str | None:
        """Returns a message if the budget is spent. The calls that are under way count too."""
        if budget is None:
            return None
        tokens = self._tokens
        usd = self._usd
        has_estimate = self._has_estimate
        for call in self._in_flight.values():
            tokens += call.usage.tokens
            if call.price_follows:
                usd += call.usage.known_usd
            else:
                usd += _charge(call.usage)
                has_estimate |= call.usage.unpriced
        if budget.tokens is not None and tokens >= budget.tokens:
            return f"the budget is spent: {tokens:,} of {budget.tokens:,} tokens"
        if budget.usd is not None and round(usd, 9) >= budget.usd:
            estimate = ", counting calls of unknown cost at a ceiling price" if has_estimate else ""
            return f"the budget is spent: ${usd:.4f} of ${budget.usd:g}{estimate}"
        return None

    def error(self, budget: Budget | None) -> BudgetError | None:
        """Returns the reason why no further call may start, if there is one."""
        if budget is None:
            return None
        spent = self.overspend(budget)
        if spent:
            return BudgetError(spent, hint=RAISE_THE_BUDGET)
        if self._unmetered:
            hint = "list its model under `free_models` if it costs nothing, or remove `budget`; then resume"
            return BudgetError(f"the budget cannot be held, as `{self._unmetered}` reported no usage", hint=hint)
        return None

    def usd_left(self, budget: Budget | None) -> float | None:
        if budget is None or budget.usd is None:
            return None
        return round(budget.usd - self._usd, 6)


def _charge(usage: Usage) -> float:
    """Returns the dollars that the usage costs the budget, at the ceiling prices if its cost is not known."""
    if not usage.unpriced:
        return usage.known_usd
    fresh = usage.input_tokens - usage.cached_tokens
    return (fresh * CEILING_INPUT + usage.cached_tokens * CEILING_CACHED + usage.output_tokens * CEILING_OUTPUT) / 1e6
