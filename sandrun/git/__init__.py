"""Everything that sandrun does with git.

`layout`, `calls`, `branches` and `status` are the plumbing. `snapshots`, `stand_ins`, `diffs` and `rescue` find out
what a node has changed. The other modules make worktrees, and commit and merge their work; a run without a worktree
does not load them.
"""
