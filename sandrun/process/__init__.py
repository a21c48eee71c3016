"""Starts, reads, times and ends process trees. It knows nothing of agents.

The runner's side is `spawn`, with `keepers`, `pipes`, `clocks` and `marks`. The other side is a process of its own:
`guardian`, with `tree` and `delegated`. The two sides share only `protocol`.
"""
