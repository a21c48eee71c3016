"""What `attach` still imports from here. `Provider.trust_file` replaces it."""

from sandrun.providers.base import interactive_argv as interactive_argv  # SHIM

TRUST_FILES = {"codex": "config.toml"}
