"""`ask` nodes, which put a question to a person."""

import re
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AfterValidator

from sandrun.errors import OutputError, RejectedError, TemplateError
from sandrun.nodes.leaf import Action, LeafNode, PrepareContext, RunContext
from sandrun.workflow.fields import Text, Texts

_USUAL_CHOICES = ("approve", "reject")


def _can_be_typed(choices: list[str]) -> list[str]:
    """Returns the choices, or raises ValueError unless they are distinct plain words that a person can type."""
    if not choices:
        raise ValueError("give at least one choice, or leave `choices` out for `approve` and `reject`")
    for number, choice in enumerate(choices):
        if not re.fullmatch(r"\w[\w./+-]*( [\w./+-]+)*", choice):
            raise ValueError(f"`{choice}` cannot be a choice; use a word or a few, with no template")
        if choice.casefold() in map(str.casefold, choices[:number]):
            raise ValueError(f"`{choice}` is listed twice")
    return choices


class AskNode(LeafNode):
    kind = "ask"

    ask: Text
    """A question for a person. The output is the answer: `{choice, message}`."""
    choices: Annotated[Texts, AfterValidator(_can_be_typed)] | None = None
    """What may be answered. Without it, `approve` or `reject`, and `reject` fails the node."""

    @property
    def offered(self) -> Sequence[str]:
        return self.choices or _USUAL_CHOICES

    def templates(self) -> dict[str, Any]:
        return {"ask": self.ask}

    def prepare(self, context: PrepareContext) -> Action:
        question = context.render.text(self.ask, "ask").strip()

        async def perform(run: RunContext) -> Any:
            if not question:
                raise TemplateError("`ask` is empty once its template is rendered")
            return self.outcome(*await run.ask(question, self.offered))

        return Action({"ask": question, "choices": list(self.offered)}, perform)

    def outcome(self, choice: str, message: str) -> dict[str, str]:
        """The node's output for an answer. Raises a Failure for a rejection, and for what is not on offer."""
        if choice not in self.offered:
            raise OutputError(f"`{choice}` is not one of its choices: {', '.join(self.offered)}")
        if choice == "reject" and not self.choices:
            raise RejectedError("the answer was `reject`", detail=message or None, hint="a resume asks again")
        return {"choice": choice, "message": message}
