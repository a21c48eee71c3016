"""`sandrun retry` and `sandrun wait`, which stay outside a run and decide when it is tried again."""
