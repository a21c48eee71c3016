"""Carries out `worktree`: work runs on a branch of its own, which is then committed and landed.

The engine calls only `manager.py`. `worktree.py` has a worktree's life from start to end, and uses the other modules.
"""
