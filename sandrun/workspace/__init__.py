"""Where nodes work: git trees, worktrees and sandboxes."""
