"""Run YAML workflows through coding-agent CLIs, and fail fast."""

__version__ = "0.4.0"
