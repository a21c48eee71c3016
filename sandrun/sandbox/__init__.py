"""Sandboxes: what a command may see, and the back ends that enforce it.

`spec.py` has the plain types. `confinement.py` is the way in, and only a run that declares a sandbox loads it.
"""
