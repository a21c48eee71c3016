"""Carries out `once_per`: a `for_each` whose items are remembered across runs. Other workflows load none of this.

`working.py` goes through the list, and `turn.py` follows one item.
"""
