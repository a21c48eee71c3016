"""When a completion signal counts, and when it is only quoted or announced."""

import pytest

from sandrun.providers.answers import ends_with_signal
from tests.support.agents import SIGNAL

PROMPT = f"Work through the list. When finished, end with:\n{SIGNAL}"


@pytest.mark.parametrize(
    "message",
    [
        "{}",
        "All done.\n\n{}\n",
        "I could not find more. {}",
        "done {}",
        "All tasks are ticked:\n{}",
        "```\ncode\n```\n{}",
        "All done.\n**{}**",
        "All done. __{}__",
        "***All done. {}***",
        "All done.\n## {}",
        "All done.\n<b>{}</b>",
        "All done.\n**{}**.",
    ],
)
def test_the_signal_counts_where_it_ends_the_message(message):
    assert ends_with_signal(message.format(SIGNAL), [SIGNAL], PROMPT)


@pytest.mark.parametrize(
    "message",
    [
        "I will print {} later.",
        "{}\nBut one task is left.",
        "The marker is `{}`",
        'You asked for "{}"',
        "> {}",
        "```\n{}",
        "```\n{}\n```",
        "~~{}~~",
        "> **{}**",
        "I will print **{}**",
        "It is _not_ **{}**",
        "**When done I will print:**\n**{}**",
        "All done.\n**`{}`**",
        "The first task is {}.",
        "When I am done I'll print {}",
        "I can't yet claim {}",
        "Once the tests pass I will end with:\n\n{}",
        "You said: " + PROMPT.replace(SIGNAL, "{}"),
    ],
)
def test_a_quoted_announced_or_echoed_signal_does_not(message):
    assert not ends_with_signal(message.format(SIGNAL), [SIGNAL], PROMPT)


def test_any_of_several_signals_counts_but_not_inside_a_word():
    assert ends_with_signal("Finished. DONE", ["BLOCKED", "DONE"], PROMPT)
    assert not ends_with_signal("The task is UNDONE", ["BLOCKED", "DONE"], PROMPT)
    assert ends_with_signal("Finished. _DONE_", ["DONE"], PROMPT)
    assert not ends_with_signal("The task is **NOT_DONE**", ["DONE"], PROMPT)
