"""`worktree`: work on a branch of its own, which is then committed and landed. `manager.py` is the way in."""
