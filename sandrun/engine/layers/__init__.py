"""A module for each layer of a node's life. `engine/run_node.py` puts them in order."""
