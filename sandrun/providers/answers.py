"""What an agent's last message amounts to.

It may give a signal, as opposed to quoting, echoing or announcing one. It may also be no answer at all, but a tool
call written as text, which a model gives when its server does not parse its calls.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

BLOCKED = "<promise>BLOCKED</promise>"
WINDOW = 8192
"""How many characters at the end of a message decide whether it gives a signal."""

_SENTENCE_END = r"[.!?\u3002\uff01\uff1f][\s*_]+|[\u3002\uff01\uff1f]|\n"
_ABOUT_THE_SIGNAL = (
    r"(?i)\b(will|would|shall|should|must|not|never|cannot|yet|when|once|until|unless|if|signal|marker|token"
    r"|print|say|output|emit|write|reply|respond|answer with|send|type|(?:end|finish)\w* with)\b"
    r"|['\u2019]ll\b|n['\u2019]t\b"
)
_EMPHASIS = r"[*_]+|</?(?:b|strong|i|em)>"
_CLOSING_MARKS = r"(?P<marks>(?:[*_.!]|</(?:b|strong|i|em)>){0,8})\Z"

_BAR = "[|\uff5c]"
# How the chat templates of open models begin a call, and how each ends it. None is for one that has no end mark.
_MARKUP = {
    r"<(?:\w+:)?(?:tool_calls?|tool_use|function_calls?)>": r"</(?:\w+:)?(?:tool_calls?|tool_use|function_calls?)>",
    r"<function=[\w.-]+>": r"</function>(?:\s*</tool_call>)?",
    r'<invoke name="': r"</invoke>",
    rf"<{_BAR}(?:tool.calls?(?:.section)?(?:.begin|.start)?|python_tag){_BAR}>": None,
    r"<\|(?:start\|>assistant<\|)?channel\|>\w+ to=": None,
    r"\[TOOL_CALLS\]": None,
    r"```tool_(?:code|call)\b": r"```",
}
_WRAPPED = r"(?s)```\w*+(?P<fenced>.*)```|<(?P<tag>tools?|response|json)>(?P<tagged>.*)</(?P=tag)>"
_CALL_KEYS = {"name", "arguments", "parameters", "id", "type"}


def ends_with_signal(message: str, signals: Sequence[str], prompt: str) -> bool:
    """Whether a message gives one of the signals. Pass at least the last WINDOW characters of it and of the prompt."""
    return _holds_signal(message[-WINDOW:], signals) and not _objection(message, signals, prompt)


def why_not_counted(message: str, signals: Sequence[str], prompt: str) -> str | None:
    """Why a signal in the message does not count. It is None if the message has no signal, or one that counts."""
    if not _holds_signal(message, signals):
        return None
    return _objection(message, signals, prompt)


def reason_for_being_blocked(message: str, prompt: str) -> str | None:
    """What an agent said before it ended with the BLOCKED signal. None if it did not.

    Unlike the completion signal, this one often follows words such as "cannot", so those do not count against it.
    """
    text = message[-WINDOW:].rstrip()
    ending = _signal_at_end(text, [BLOCKED])
    if ending is None or _repeats_prompt(text, prompt):
        return None
    return text[: ending.start()].rstrip("*_ \n")


def _holds_signal(text: str, signals: Sequence[str]) -> bool:
    return any(signal.strip() in text for signal in signals)


def _objection(message: str, signals: Sequence[str], prompt: str) -> str | None:
    """Returns why the signal that a message holds does not count, or None if it counts."""
    text = message[-WINDOW:].rstrip()
    ending = _signal_at_end(text, signals)
    if ending is None:
        return "it is not the last thing in the message"
    if _repeats_prompt(text, prompt):
        return "the message only repeats the prompt"
    before = _without_markup(text[: ending.start()], ending["marks"])
    if before is None:
        return "it is part of a sentence"
    if ending[0][0].isalnum() and re.search(r"[\w-]\Z", before):
        return "it is part of a longer word"
    line = before.rpartition("\n")[2]
    if line.lstrip().startswith(">") or line.endswith(("`", '"', "'", "\u201c", "\u2018")):
        return "it is quoted"
    if len(message) <= WINDOW and before.count("```") % 2 == 1:
        return "it is in a code block"
    if _announces_signal(before):
        return "the words before it speak of it, or set a condition"
    return None


def _signal_at_end(text: str, signals: Sequence[str]) -> re.Match[str] | None:
    for signal in map(str.strip, signals):
        ending = signal in text and re.search(re.escape(signal) + _CLOSING_MARKS, text)
        if ending:
            return ending
    return None


def _repeats_prompt(text: str, prompt: str) -> bool:
    return text.endswith(prompt[-WINDOW:].strip()[-WINDOW // 2 :])


def _without_markup(before: str, marks: str) -> str | None:
    """What comes before the signal, less the Markdown that `marks` close. None if they make it part of a sentence."""
    if not marks:
        return before
    above, newline, line = before.rpartition("\n")
    if "." in marks or "!" in marks:
        has_words = re.sub(_EMPHASIS, "", line).strip("# \t")
        if has_words:
            return None
        return above + newline
    if re.search(_EMPHASIS, line):
        return above + newline + line.rstrip("*_")
    return None


def _announces_signal(before: str) -> bool:
    """Whether the last sentence before a signal speaks of it or sets a condition, as "I will print" does."""
    words = re.sub(_EMPHASIS, " ", before)
    words = re.sub(r"(?m)^#+ ", "", words)
    # A line that ends in a colon leads into the next: "When I am done I will print:".
    if words.rstrip().endswith(":"):
        words = words.rstrip()
    last_sentence = re.split(_SENTENCE_END, words)[-1]
    return bool(re.search(_ABOUT_THE_SIGNAL, last_sentence))


def is_tool_call(answer: str, prompt: str) -> bool:
    """Whether the answer ends in a tool call written as text. One that the prompt speaks of is a real answer."""
    answer = answer.strip()
    wrapped = answer.startswith(("```", "<")) and re.fullmatch(_WRAPPED, answer)
    if wrapped:
        inner = (wrapped["fenced"] or wrapped["tagged"] or "").strip()
        if _ends_in_markup(inner, prompt) or _is_json_call(inner, prompt):
            return True
    return _ends_in_markup(answer, prompt) or _is_json_call(answer, prompt)


def _ends_in_markup(answer: str, prompt: str) -> bool:
    """Whether the answer ends in a chat template's markup for a tool call, neither quoted nor in the prompt."""
    if not any(sign in answer for sign in "<[`"):
        return False
    opening = re.search("|".join(f"({each})" for each in _MARKUP), answer)
    if opening is None or opening.lastindex is None:
        return False
    mark = opening[opening.lastindex]
    closing = list(_MARKUP.values())[opening.lastindex - 1]
    is_in_code_block = answer.count("```", 0, opening.start()) % 2 == 1
    is_quoted = answer[: opening.start()].endswith(("`", '"', "'"))
    if is_in_code_block or is_quoted or mark.strip("<>[]`") in prompt:
        return False
    # A server may take the end mark for a stop word, and drop it.
    if answer.endswith(("}", "]")) and answer[opening.end() :].lstrip().startswith(("{", "[")):
        return True
    if closing is None:
        return answer.endswith((">", ")", "}", "]"))
    return bool(re.search(rf"(?:{closing})\Z", answer[-200:]))


def _is_json_call(text: str, prompt: str) -> bool:
    if not text.startswith(("{", "[")) or '"name"' not in text:
        return False
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        calls = value if isinstance(value, list) else [value]
        return all(_is_call(each, prompt) for each in calls)
    return False


def _is_call(value: Any, prompt: str) -> bool:
    match value:
        case {"type": "tool_use", "name": str(), "input": dict()}:
            return "tool_use" not in prompt
        case {"type": "function", "function": dict(inner)}:
            return _is_call(inner, prompt)
        case {"name": str()} if value.keys() <= _CALL_KEYS:
            # The arguments are an object, or that as JSON text.
            return any(str(value.get(key)).startswith("{") and key not in prompt for key in ("arguments", "parameters"))
    return False
