"""Whether an agent has given its completion signal, as opposed to quoting, echoing or announcing it."""

import re
from collections.abc import Sequence

WINDOW = 8192
"""How much of a message's end decides."""

_SENTENCE_END = re.compile(r"[.!?\u3002\uff01\uff1f][\s*_]+|[\u3002\uff01\uff1f]|\n")
_ABOUT_THE_SIGNAL = re.compile(
    r"\b(will|would|shall|should|must|not|never|cannot|yet|when|once|until|unless|if|signal|marker|token"
    r"|print|say|output|emit|write|reply|respond|answer with|send|type|(?:end|finish)\w* with)\b"
    r"|['\u2019]ll\b|n['\u2019]t\b",
    re.IGNORECASE,
)


def ends_with_signal(message: str, signals: Sequence[str], prompt: str) -> bool:
    """Pass at least the last WINDOW characters of the message and of the prompt."""
    text = message[-WINDOW:].rstrip()
    signal = next((signal for signal in map(str.strip, signals) if text.endswith(signal)), None)
    if signal is None or text.endswith(prompt[-WINDOW:].strip()[-WINDOW // 2 :]):
        return False
    before = text.removesuffix(signal)
    line = before.rpartition("\n")[2]
    is_part_of_a_word = signal[0].isalnum() and bool(re.search(r"[\w-]\Z", before))
    is_quoted = line.lstrip().startswith(">") or line.endswith(("`", '"', "'", "\u201c", "\u2018"))
    is_in_open_fence = len(message) <= WINDOW and before.count("```") % 2 == 1
    # A line that ends in a colon leads into the next: "When I am done I will print:".
    lead_in = before.rstrip() if before.rstrip().endswith(":") else before
    is_announced = bool(_ABOUT_THE_SIGNAL.search(_SENTENCE_END.split(lead_in)[-1]))
    return not (is_part_of_a_word or is_quoted or is_in_open_fence or is_announced)
