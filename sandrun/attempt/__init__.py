"""This package prepares an attempt at a run, checks it, hands it to the engine, and records it however it ends."""
