"""Sandboxes: what a command may see, and the back ends that enforce it."""
