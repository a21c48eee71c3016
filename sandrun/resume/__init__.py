"""This package decides what an attempt reuses from earlier ones.

The modules here serve the engine in every attempt: they give each result its digests, and reuse one whose digests are
unchanged. `planner` runs only before a resume, and decides which results are to be discarded first.
"""
