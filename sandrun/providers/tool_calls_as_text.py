"""Notices an answer that is a tool call written as text, as a model gives when its server does not parse its calls."""

import json
import re
from contextlib import suppress
from typing import Any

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


def is_tool_call(answer: str, prompt: str) -> bool:
    """Whether the answer ends in such a call. One that the prompt asks for, or speaks of, is an answer."""
    answer = answer.strip()
    if wrapped := re.fullmatch(_WRAPPED, answer):
        inner = (wrapped["fenced"] or wrapped["tagged"] or "").strip()
        if _ends_in_markup(inner, prompt) or _is_json_call(inner, prompt):
            return True
    return _ends_in_markup(answer, prompt) or _is_json_call(answer, prompt)


def _ends_in_markup(answer: str, prompt: str) -> bool:
    if not any(sign in answer for sign in "<[`"):
        return False
    opening = re.search("|".join(f"({each})" for each in _MARKUP), answer)
    if opening is None or opening.lastindex is None:
        return False
    mark, closing = opening[opening.lastindex], list(_MARKUP.values())[opening.lastindex - 1]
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
        return all(_is_call(each, prompt) for each in (value if isinstance(value, list) else [value]))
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
