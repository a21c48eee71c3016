"""What is kept of runs on disk, and how it is read back.

`store` finds and locks the folder of a run, and `recorder` writes an attempt into it. The `journal` there lists the
run's events, which `state` adds up. `memory` is what a backlog keeps from one run to the next.
"""
