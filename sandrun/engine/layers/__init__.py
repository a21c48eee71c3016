"""A module for each layer of a node's life. `engine/life.py` puts them in order."""
