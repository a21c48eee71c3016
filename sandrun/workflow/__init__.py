"""The workflow file: YAML, models, checks and templates."""
