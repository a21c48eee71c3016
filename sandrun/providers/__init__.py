"""A module for each agent CLI. No I/O: settings become a launch plan, and output lines become a verdict."""
