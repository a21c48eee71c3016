"""What sandrun knows of each agent CLI: a node's settings become a launch plan, and output lines become a verdict.

Each CLI is one module or package, which `registry` names. The other modules hold what the CLIs share.
Nothing here starts a process or uses the network, and a CLI's own files are read only through `cli_home`.
"""
