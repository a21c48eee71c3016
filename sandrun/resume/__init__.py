"""Decides what a run's next attempt reuses from the earlier ones. A first attempt loads none of this.

`plan.py` runs before any node, and refuses the resume or discards the results that must not be reused. `reuse.py`
then answers the engine for each execution. The `format_1` modules serve only records of release 0.3 and before.
"""
