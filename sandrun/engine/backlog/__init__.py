"""Carries out `once_per`: a `for_each` whose items are remembered across runs. Other workflows load none of this.

`working.py` goes through the list, and `turn.py` follows one item. `outside_changes.py` asks git what has become of an
item's work since the last run.
"""
