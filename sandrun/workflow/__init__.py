"""The workflow file, from its text to a checked graph of nodes.

`load.py` takes the steps in order: `document.py` parses the YAML, `models.py` gives it its shape, `graph.py` orders the
nodes, `settings.py` fills in what they leave open, and `checks.py` finds the remaining problems. `templates.py` renders
values later, as the nodes run.
"""
