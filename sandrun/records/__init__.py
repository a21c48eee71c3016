"""Run folders: the journal, the logs, and queries over them."""
