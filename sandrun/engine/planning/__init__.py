"""All that happens before a node runs: checks, inputs, secrets, and which run an attempt belongs to."""
