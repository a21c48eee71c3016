"""`export` and `import`: a run as one file, and back into a store and a checkout."""
