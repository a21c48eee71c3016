"""The agent node: one call of a provider CLI."""
