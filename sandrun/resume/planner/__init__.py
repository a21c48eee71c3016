"""Before a resume: gathers the facts, decides what becomes of each recorded execution, and applies that once."""
