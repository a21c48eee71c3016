"""Whether an agent has given its completion signal, as opposed to quoting, echoing or announcing it."""

import re
from collections.abc import Sequence

BLOCKED = "<promise>BLOCKED</promise>"
WINDOW = 8192
"""How much of a message's end decides."""

_SENTENCE_END = r"[.!?\u3002\uff01\uff1f][\s*_]+|[\u3002\uff01\uff1f]|\n"
_ABOUT_THE_SIGNAL = (
    r"(?i)\b(will|would|shall|should|must|not|never|cannot|yet|when|once|until|unless|if|signal|marker|token"
    r"|print|say|output|emit|write|reply|respond|answer with|send|type|(?:end|finish)\w* with)\b"
    r"|['\u2019]ll\b|n['\u2019]t\b"
)
_EMPHASIS = r"[*_]+|</?(?:b|strong|i|em)>"
_CLOSING_MARKS = r"(?P<marks>(?:[*_.!]|</(?:b|strong|i|em)>){0,8})\Z"


def ends_with_signal(message: str, signals: Sequence[str], prompt: str) -> bool:
    """Pass at least the last WINDOW characters of the message and of the prompt."""
    text = message[-WINDOW:]
    return any(signal.strip() in text for signal in signals) and not _objection(message, signals, prompt)


def reason_for_being_blocked(message: str, prompt: str) -> str | None:
    """What an agent said before it ended with the BLOCKED signal. None if it did not.

    Unlike the completion signal, this one often follows words such as "cannot", so those do not count against it.
    """
    text = message[-WINDOW:].rstrip()
    ending = re.search(re.escape(BLOCKED) + _CLOSING_MARKS, text)
    if ending is None or _repeats_prompt(text, prompt):
        return None
    return text[: ending.start()].rstrip("*_ \n")


def why_not_counted(message: str, signals: Sequence[str], prompt: str) -> str | None:
    """For a message that holds a signal which does not count."""
    return _objection(message, signals, prompt) if any(signal.strip() in message for signal in signals) else None


def _objection(message: str, signals: Sequence[str], prompt: str) -> str | None:
    text = message[-WINDOW:].rstrip()
    present = (signal for signal in map(str.strip, signals) if signal in text)
    endings = (re.search(re.escape(signal) + _CLOSING_MARKS, text) for signal in present)
    ending = next(filter(None, endings), None)
    if ending is None:
        return "it is not the last thing in the message"
    if _repeats_prompt(text, prompt):
        return "the message only repeats the prompt"
    before = _without_markup(text[: ending.start()], ending["marks"])
    if before is None:
        return "it is part of a sentence"
    line = before.rpartition("\n")[2]
    is_part_of_a_word = ending[0][0].isalnum() and bool(re.search(r"[\w-]\Z", before))
    is_quoted = line.lstrip().startswith(">") or line.endswith(("`", '"', "'", "\u201c", "\u2018"))
    is_in_open_fence = len(message) <= WINDOW and before.count("```") % 2 == 1
    # A line that ends in a colon leads into the next: "When I am done I will print:".
    words = re.sub(r"(?m)^#+ ", "", re.sub(_EMPHASIS, " ", before))
    lead_in = words.rstrip() if words.rstrip().endswith(":") else words
    is_announced = bool(re.search(_ABOUT_THE_SIGNAL, re.split(_SENTENCE_END, lead_in)[-1]))
    objections = {
        "it is part of a longer word": is_part_of_a_word,
        "it is quoted": is_quoted,
        "it is in a code block": is_in_open_fence,
        "the words before it speak of it, or set a condition": is_announced,
    }
    return next((objection for objection, holds in objections.items() if holds), None)


def _repeats_prompt(text: str, prompt: str) -> bool:
    return text.endswith(prompt[-WINDOW:].strip()[-WINDOW // 2 :])


def _without_markup(before: str, marks: str) -> str | None:
    """What comes before the signal, less the Markdown that `marks` close. None if they make it part of a sentence."""
    above, newline, line = before.rpartition("\n")
    if "." in marks or "!" in marks:
        return None if re.sub(_EMPHASIS, "", line).strip("# \t") else above + newline
    if not marks:
        return before
    return above + newline + line.rstrip("*_") if re.search(_EMPHASIS, line) else None
