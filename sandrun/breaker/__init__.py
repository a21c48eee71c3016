"""Whether and when an agent call may start: the breaker and `limits`, which all runs of one home share."""
