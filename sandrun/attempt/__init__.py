"""One attempt at a run: it is prepared, checked, handed to the engine, and recorded however it ends."""
