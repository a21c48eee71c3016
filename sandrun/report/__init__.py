"""Turns events and records into text for people and for scripts.

`terminal` writes to the two streams, and `words` has the phrases that the screens share. A run is followed by
`progress` and ends with `summary`. A screen that only one small command uses is in that command's module.
"""
