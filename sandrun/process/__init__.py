"""Starting, reading, timing and ending process trees. Knows nothing of agents."""
