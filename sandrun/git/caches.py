"""Files that tools make again by themselves. They are nobody's work."""

import re

_CACHE = re.compile(
    r"(?:^|/)(?:node_modules|__pycache__|[^/]*\.(?:py[co]|egg-info|tsbuildinfo)|\.(?:pytest|mypy|ruff)_cache"
    r"|\.[^/]*\.swp|\.coverage(?:\.[^/]*\.\d+\.[^/]*)?"
    r"|\.(?:tox|nox|eggs|hypothesis|gradle|next|nuxt|turbo|svelte-kit|parcel-cache|sass-cache|eslintcache|DS_Store))"
    r"(?:/|\Z)"
)


def is_cache(path: str) -> bool:
    """For a path that git does not track."""
    return _CACHE.search(path) is not None
