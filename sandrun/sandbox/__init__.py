"""Sandboxes: what a command may see, and the back ends that enforce it.

`spec.py` has the plain types, which any run may import. `confinement.py` is the way into all the rest, and only a run
that declares a sandbox loads it.
"""
