"""A module for each kind of leaf node."""
