"""Runs the nodes of a workflow and emits events. It never retries. `run_node.py` is the place to start reading."""
