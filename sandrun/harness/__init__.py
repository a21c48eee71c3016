"""What stands outside a run and decides when it is tried again: `sandrun retry` and `sandrun wait`."""
