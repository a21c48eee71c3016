"""Masks as 0.2 and the release before it did. Their records hold those masks, and digests that were made with them."""

import re
from collections.abc import Iterable
from typing import Any

from sandrun.masking.credentials import is_plain_key
from sandrun.masking.spellings import as_number_mask, as_text_spellings

_SHORTEST = 8
_SECRET_NAME = r"(^|_)(KEYS?|PASS|PAT|CREDENTIALS?)(_|$)|(APIKEY|TOKEN|SECRETS?|PASSWORD|PASSWD)(_|\d*$)"
_NAMES_A_PLACE = r"_(FILE|PATH|DIR|URL)$|^GIT_CONFIG_KEY_"
_URL_PASSWORD = r"\w+://[^/\s:@]*:([^/\s@]+)@"
_OPENING = "***[secret:"


class Format1Masks:
    """The old masks, which serve only to make the old digests again. Nothing is printed or stored with them."""

    def __init__(self) -> None:
        self._secrets: dict[tuple[str, str], bool] = {}
        """Says for each name and value whether it is only a plain key, such as an issue's."""
        self._masking: _Masking | None = None

    def add(self, name: str, secret: str, is_plain: bool = False) -> None:
        if self._secrets.get((name, secret)) != is_plain:
            self._secrets[name, secret] = is_plain
            self._masking = None

    def add_guess(self, owner: str, name: str, value: str) -> tuple[str, str] | None:
        """Returns the name and the secret, if those releases took the variable or a part of it for one."""
        if len(value) < _SHORTEST:
            return None
        if re.search(_SECRET_NAME, name.upper()) and not re.search(_NAMES_A_PLACE, name.upper()):
            self.add(owner + name, value, is_plain_key(name, value))
            return owner + name, value
        if "@" not in value:
            return None
        url = re.match(_URL_PASSWORD, value)
        if url and len(url[1]) >= _SHORTEST:
            self.add(f"{owner}{name}.password", url[1])
            return f"{owner}{name}.password", url[1]
        return None

    def mask(self, value: Any) -> Any:
        self._masking = self._masking or _Masking(self._secrets)
        return self._masking.of(value)

    def mask_inputs(self, inputs: dict[str, Any]) -> Any:
        """Masks all but plain keys. With those masked, the run of one issue would be taken for that of another."""
        if not inputs:
            return inputs
        return _Masking(each for each, is_plain in self._secrets.items() if not is_plain).of(inputs)


class _Masking:
    def __init__(self, secrets: Iterable[tuple[str, str]]) -> None:
        self._masks = {_OPENING: f"{_OPENING}:"}
        for name, secret in secrets:
            label = re.sub(r"[^\w.-]", "-", name, flags=re.ASCII)
            for form, spelling in as_text_spellings(secret):
                if spelling.strip():
                    self._masks.setdefault(_as_valid_text(spelling), f"{_OPENING}{label}{form}]")
        self._longest_first = sorted(self._masks, key=len, reverse=True)

    def of(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.of(key): self.of(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [self.of(item) for item in value]
        if isinstance(value, str):
            return self._of_text(_as_valid_text(value))
        if type(value) in (int, float) and str(value) in self._masks:
            return as_number_mask(self._masks[str(value)])
        return value

    def _of_text(self, text: str) -> str:
        found = [re.escape(spelling) for spelling in self._longest_first if spelling in text]
        if not found:
            return text
        return re.sub("|".join(found), lambda match: self._masks[match[0]], text)


def _as_valid_text(text: str) -> str:
    return text.encode(errors="replace").decode()
