"""Replaces known secrets by masks, and masks by the secrets again.

A mask such as `***[secret:API_KEY/json]` has a label, which names the secret, and a form, which names its spelling.
A `Masker` works on bytes, text and JSON values, and `change_text` applies it to the fields of an event.
"""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import cache, lru_cache
from types import NoneType
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from sandrun.errors import ErrorInfo, TemplateError
from sandrun.masking.credentials import credentials_in, format_1_guess, is_plain_key
from sandrun.masking.spellings import FRAGMENT, Needles, as_base64_spellings, as_number_mask, as_text_spellings
from sandrun.text import from_bytes, to_bytes

MASK_OPENING = "***[secret:"
# Text that only looks like a mask gets a second colon, so that it can never be traded for the secret.
_OPENING = MASK_OPENING.encode()
_MASK = re.escape(_OPENING) + rb"(?::|([\w.-]+)(/[\w./-]*)?\])"
_NUMBER_MASK = re.escape(MASK_OPENING) + r"[\w.-]+/number\]"
_LONGEST_MASK = 1024
_LONGEST_RESPELLED = 64 * 1024
"""A longer secret is a node's whole output, so only its plainest spellings are masked."""


class MissingSecret(TemplateError):
    """A stored value held a secret that this attempt was not given."""


class Masker:
    """The secrets that one process knows."""

    def __init__(self) -> None:
        self._secrets: dict[str, str] = {}
        """Every secret that can be restored, by label. That includes those that are no longer masked."""
        self._labels: dict[tuple[str, str], str] = {}
        """The label of each name and secret."""
        self._namesakes: Counter[str] = Counter()
        """How many further secrets have had each name."""
        self._wanted: dict[tuple[str, str | None], None] = {}
        """The labels to mask, in order, each with the variable or input that it was guessed from."""
        self._not_secrets: set[str] = set()
        self._masks_written: set[bytes] = set()
        self.format_1_secrets: dict[tuple[str, str], bool] = {}
        """What format 1 took for secrets, by name and value. True marks a plain key, such as `ISSUE_KEY`."""
        self._reset_masks()

    def _reset_masks(self) -> None:
        self._masks = {_OPENING: _OPENING + b":"}
        self._needles = Needles()
        self._needles.add(_OPENING)

    def add(self, name: str, secret: str) -> None:
        """Adds a secret that the workflow declares, as an input or a variable."""
        self.format_1_secrets[name, secret] = False
        self.add_found([(name, secret)])

    def add_found(self, found: Iterable[tuple[str, str]], guessed_from: str | None = None) -> None:
        """Adds secrets with their labels. If they are `guessed_from` a variable or input, `overrule` can undo that."""
        for name, secret in found:
            label = self._remember(name, secret)
            if (label, guessed_from) not in self._wanted:
                self._wanted[label, guessed_from] = None
                if guessed_from not in self._not_secrets:
                    self._start_masking(label, secret)

    def add_variables(self, variables: Mapping[str, str], listed: Collection[str], owner: str = "") -> None:
        """Adds the variables that are `listed` as secrets, and the credentials in all the variables."""
        for name, value in variables.items():
            if name in listed:
                self.add(owner + name, value)
            self.add_found(credentials_in(owner + name, name, value), name)
            if name not in listed:
                self._add_format_1_guess(owner, name, value)

    def _add_format_1_guess(self, owner: str, name: str, value: str) -> None:
        """Remembers what a record of format 1 may have masked, so that it can be restored. It is not masked now."""
        guess = format_1_guess(name, value)
        if guess:
            label, secret = guess
            self.format_1_secrets[owner + label, secret] = label == name and is_plain_key(name, value)
            self._remember(owner + label, secret)

    def overrule(self, not_secrets: Collection[str]) -> None:
        """Stops masking what was or will be guessed from these variables and inputs. Their masks are still restored."""
        if self._not_secrets.issuperset(not_secrets):
            return
        self._not_secrets.update(not_secrets)
        self._reset_masks()
        for label, guessed_from in self._wanted:
            if guessed_from not in self._not_secrets:
                self._start_masking(label, self._secrets[label])

    def _remember(self, name: str, secret: str) -> str:
        """Stores a secret and returns its label. A second secret named `env.TOKEN` is labelled `env.2.TOKEN`."""
        if (name, secret) not in self._labels:
            first = _as_label(name)
            label = first
            owner, dot, last = first.rpartition(".")
            while self._secrets.setdefault(label, secret) != secret:
                self._namesakes[first] += 1
                label = f"{owner}{dot}{self._namesakes[first] + 1}.{last}"
            self._labels[name, secret] = label
        return self._labels[name, secret]

    def _start_masking(self, label: str, secret: str) -> None:
        for form, spelling in _spellings(secret).items():
            # A line's end stays outside the mask, or a command's output would not be trimmed as it is without a secret.
            if spelling not in self._masks and not spelling.endswith((b"\n", b"\r")):
                self._masks[spelling] = _OPENING + f"{label}{form}]".encode()
                self._needles.add(spelling)

    @property
    def secrets_known(self) -> int:
        return len(self._secrets)

    def holds_secret(self, data: bytes) -> bool:
        return any(spelling != _OPENING for _, spelling in self._needles.find(data))

    def mask_bytes(self, data: bytes) -> bytes:
        if not self._needles.any_in(data):
            return data
        masked, _ = self._mask_until(data, len(data))
        return masked

    def mask_chunk(self, data: bytes) -> tuple[bytes, bytes]:
        """Returns the masked start of `data`, and its unmasked end, which the next chunk may turn into a secret."""
        return self._mask_until(data, self._needles.unfinished_from(data))

    def _mask_until(self, data: bytes, cut: int) -> tuple[bytes, bytes]:
        parts = []
        done = 0
        for at, spelling in self._needles.find(data):
            if at >= cut:
                break
            mask = self._masks[spelling]
            parts += [data[done:at], mask]
            self._masks_written.add(mask)
            done = at + len(spelling)
        return b"".join([*parts, data[done:cut]]), data[max(done, cut) :]

    def mask_text(self, text: str) -> str:
        """Returns the very same object if there is nothing to mask, which lets `change_text` skip a copy."""
        if text.isascii() and (len(text) < self._needles.shortest or not self._needles.any_in(text.encode())):
            return text
        masked = from_bytes(self.mask_bytes(to_bytes(text)))
        return text if masked == text else masked

    def mask(self, value: Any) -> Any:
        """Returns a JSON value with its secrets masked."""
        return _map_scalars(value, self._mask_scalar)

    def _mask_scalar(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.mask_text(value)
        if type(value) in (int, float):
            mask = self._masks.get(str(value).encode())
            if mask:
                return as_number_mask(mask.decode())
        return value

    def unmask_bytes(self, data: bytes) -> bytes:
        return self.rewrite_masks(data, lambda _, spelling: spelling)

    def rewrite_masks(self, masked: bytes, stand_in: Callable[[str, bytes], bytes]) -> bytes:
        """Replaces each mask by what `stand_in` returns for its label and its spelling. It raises MissingSecret."""
        if _OPENING not in masked:
            return masked

        def rewrite(match: re.Match[bytes]) -> bytes:
            if match[1] is None:
                return _OPENING
            label = match[1].decode()
            form = (match[2] or b"").decode()
            spelling = _spellings(self._secrets.get(label, "")).get(form)
            if spelling is None:
                raise MissingSecret(f"a stored value holds the secret {label}, which this attempt was not given")
            # Had the secret changed since, its new fragment would not fit between the old neighbours.
            if form.startswith(FRAGMENT) and match[0] not in self._masks_written:
                raise MissingSecret(f"a stored value holds the secret {label} in base64, which cannot be restored")
            return stand_in(label, spelling)

        return re.sub(_MASK, rewrite, masked)

    def unmask(self, value: Any) -> Any:
        return _map_scalars(value, self._unmask_scalar)

    def _unmask_scalar(self, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        text = from_bytes(self.unmask_bytes(to_bytes(value)))
        if value.endswith("/number]") and re.fullmatch(_NUMBER_MASK, value):
            return json.loads(text)
        return text

    def clip(self, text: str, length: int) -> str:
        """Shortens text that is not masked yet. It never cuts inside a secret, as half of one would pass unmasked."""
        if len(text) <= length:
            return text
        data = to_bytes(text)
        cut = len(to_bytes(text[:length]))
        for at, spelling in self._needles.find(data):
            if at + len(spelling) > cut:
                cut = min(cut, at)
                break
        return f"{from_bytes(data[:cut])}..."


class MaskedStream:
    """Masks chunk after chunk, and holds back an end that the next may turn into a secret."""

    def __init__(self, masker: Masker) -> None:
        self._masker = masker
        self._held = b""

    def feed(self, chunk: bytes) -> bytes:
        data, self._held = self._masker.mask_chunk(self._held + chunk)
        return data

    def end(self) -> bytes:
        rest = self._held
        self._held = b""
        return self._masker.mask_bytes(rest)


def masks_in(masked: Iterable[bytes]) -> set[str]:
    """Returns the masks in a stream. Text that only looked like a mask is there as its escaped opening."""
    masks: set[str] = set()
    end = b""
    for chunk in masked:
        data = end + chunk
        if _OPENING in data:
            masks.update(match[0].decode() for match in re.finditer(_MASK, data))
        end = data[-_LONGEST_MASK:]
    return masks


def labels_in(masked: Iterable[bytes]) -> set[str]:
    """Returns the labels of the masks in a stream. An empty label means text that only looked like a mask."""
    return {mask[len(_OPENING) : -1].partition("/")[0] for mask in masks_in(masked)}


def with_short_masks(masked: str) -> str:
    """Turns each mask into three stars, for a label or a short line. That includes a last one that is cut off."""
    return re.sub(re.escape(MASK_OPENING) + r"[^\]]*\]?", "***", masked)


def _as_label(name: str) -> str:
    return re.sub(r"[^\w.-]", "-", name, flags=re.ASCII)


@lru_cache(maxsize=256)
def _spellings(secret: str) -> dict[str, bytes]:
    if len(secret) > _LONGEST_RESPELLED:
        spellings = [("", secret), ("/trimmed", secret.strip()), ("/json-ascii", json.dumps(secret)[1:-1])]
    else:
        spellings = [*as_text_spellings(secret), *as_base64_spellings(secret)]
    return {form: to_bytes(text) for form, text in spellings if text.strip()}


def _map_scalars(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {change(key): _map_scalars(item, change) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_map_scalars(item, change) for item in value]
    return change(value)


# Every field of an event that can hold text is masked, unless it is marked `Safe`.

T = TypeVar("T")

_SAFE = "safe"
Safe = Annotated[T, _SAFE]
"""A field that is never masked: an id, a digest, or a name that must be read back exactly, as in `key: Safe[str]`."""

# `errors` lies below this package, so it cannot mark them itself.
_SAFE_IN_AN_ERROR = ("type", "node", "source", "log", "worktree")


def change_text(record: T, change: Callable[[Any], Any]) -> T:
    """Applies `change` to the text in a dataclass's fields, at any depth. It returns `record` if nothing changes."""
    changes = {}
    for name, is_json in _text_fields(type(record)):  # type: ignore[arg-type]
        value = getattr(record, name)
        if value is None:
            continue
        changed = change(value) if is_json else _change_typed(value, change)
        if changed is not value:
            changes[name] = changed
    if not changes:
        return record
    return replace(record, **changes)  # type: ignore[type-var]


def _change_typed(value: Any, change: Callable[[Any], Any]) -> Any:
    """Changes the text in a field of a declared type. Its numbers stay, as a mask would not fit that type."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_change_typed(key, change): _change_typed(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple) and value:
        return type(value)(_change_typed(item, change) for item in value)
    if is_dataclass(value):
        return change_text(value, change)
    return value


@cache
def _text_fields(kind: type) -> list[tuple[str, bool]]:
    """Returns the name of each field that may hold text, and whether that field takes any JSON value."""
    safe = _SAFE_IN_AN_ERROR if kind is ErrorInfo else ()
    return [
        (each.name, Any in (each.type, *get_args(each.type)))
        for each in fields(kind)
        if each.name not in safe and _may_hold_text(each.type)
    ]


def _may_hold_text(annotation: Any) -> bool:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Literal or (origin is Annotated and _SAFE in arguments):
        return False
    if arguments:
        return any(map(_may_hold_text, arguments))
    if isinstance(annotation, type) and is_dataclass(annotation):
        return bool(_text_fields(annotation))
    return annotation not in (int, float, bool, NoneType, ...)


@lru_cache(maxsize=256)
def slow_hash(secrets: bytes, salt: bytes) -> bytes:
    """Returns a digest of secrets that may be stored. Testing a guess against it is as slow as for a password."""
    return hashlib.scrypt(secrets, salt=salt, n=2**14, r=8, p=1)
