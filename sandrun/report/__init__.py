"""Turns events and records into text for people and for scripts.

`terminal` writes to the two streams, and `words` has the phrases that the screens share. A run is followed by
`progress` and ends with `summary` and `output`. Most other modules are the screen of one command.
"""
