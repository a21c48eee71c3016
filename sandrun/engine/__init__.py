"""One attempt at a workflow: order, strategies, loops and reuse. It emits events and never retries."""
