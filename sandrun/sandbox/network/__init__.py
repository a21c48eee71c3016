"""The list of hosts that a sandbox may reach, and the proxy that enforces it."""
