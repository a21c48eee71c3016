"""Before a resume, the planner gathers the facts, decides what becomes of each execution, and applies that once."""
