"""What a run has spent over all its attempts, and whether another agent call may start."""

from sandrun.errors import RAISE_THE_BUDGET, BudgetError
from sandrun.events import AttemptStarted, BranchStarted, Event, NodeFinished, Usage, UsageReported
from sandrun.workflow.options import Budget

# Dollars a million tokens, charged to the budget for a call that was cut off before it gave its cost.
CEILING_INPUT, CEILING_CACHED, CEILING_OUTPUT = 15.0, 1.5, 75.0


class Ledger:
    def __init__(self) -> None:
        self.session_totals: dict[str, Usage] = {}
        self._in_flight: dict[str, Usage] = {}
        self._tokens = 0
        self._usd = 0.0
        self._has_estimate = False

    def apply(self, event: Event) -> None:
        match event:
            case UsageReported():
                self._in_flight[event.path] = event.usage
                if event.session_id:
                    self.session_totals[event.session_id] = event.session_total
            case NodeFinished() | BranchStarted():
                self._settle(event.path)
            case AttemptStarted():
                for path in list(self._in_flight):
                    self._settle(path)

    def _settle(self, path: str) -> None:
        if usage := self._in_flight.pop(path, None):
            self._tokens += usage.tokens
            self._usd += _ceiling(usage) if usage.unpriced else usage.usd or 0
            self._has_estimate |= usage.unpriced

    def overspend(self, budget: Budget | None) -> str | None:
        """How the budget is spent, if it is."""
        tokens = self._tokens + sum(usage.tokens for usage in self._in_flight.values())
        usd = round(self._usd + sum(usage.usd or 0 for usage in self._in_flight.values()), 9)
        if budget and budget.tokens is not None and tokens >= budget.tokens:
            return f"the budget is spent: {tokens:,} of {budget.tokens:,} tokens"
        if budget and budget.usd is not None and usd >= budget.usd:
            estimate = ", counting calls of unknown cost at a ceiling price" if self._has_estimate else ""
            return f"the budget is spent: ${usd:.4f} of ${budget.usd:g}{estimate}"
        return None

    def error(self, budget: Budget | None) -> BudgetError | None:
        spent = budget and self.overspend(budget)
        return BudgetError(spent, hint=RAISE_THE_BUDGET) if spent else None

    def usd_left(self, budget: Budget | None) -> float | None:
        return None if budget is None or budget.usd is None else round(budget.usd - self._usd, 6)


def _ceiling(usage: Usage) -> float:
    fresh = usage.input_tokens - usage.cached_tokens
    return (fresh * CEILING_INPUT + usage.cached_tokens * CEILING_CACHED + usage.output_tokens * CEILING_OUTPUT) / 1e6
