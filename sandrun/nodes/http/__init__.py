"""The `http` node: one request, sent once."""
