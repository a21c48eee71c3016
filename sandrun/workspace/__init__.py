"""The git tree that nodes work in."""
