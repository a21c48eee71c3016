"""A sandbox's `network`: on, off, or a list of the hosts that may be reached."""

Network = bool | list[str]
