"""git: what changed in a tree, and worktrees with their commits and merges."""
