"""Which variables the first release took for secrets. Its records hold their masks, and fingerprints made with them."""

import re

_SHORTEST = 8
_SECRET_NAME = r"(^|_)(KEYS?|PASS|PAT|CREDENTIALS?)(_|$)|(APIKEY|TOKEN|SECRETS?|PASSWORD|PASSWD)(_|\d*$)"
_NAMES_A_PLACE = r"_(FILE|PATH|DIR|URL)$|^GIT_CONFIG_KEY_"
_URL_PASSWORD = r"\w+://[^/\s:@]*:([^/\s@]+)@"


def guess(name: str, value: str) -> tuple[str, str] | None:
    """What follows the variable's name in the label, and the secret."""
    if len(value) < _SHORTEST:
        return None
    if re.search(_SECRET_NAME, name.upper()) and not re.search(_NAMES_A_PLACE, name.upper()):
        return "", value
    url = re.match(_URL_PASSWORD, value) if "@" in value else None
    return (".password", url[1]) if url and len(url[1]) >= _SHORTEST else None
