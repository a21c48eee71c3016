"""The agent node, which is one call of a provider's CLI.

`keys` has what a workflow may write, and `spec` makes that a kind of node. `plan` renders the prompt and the command
line, and `call` runs them and gives the verdict. Meanwhile `watcher` follows the output, through `stream_log`, and
`reporting` tells the record. `in_sandbox` is loaded only for a call that has a sandbox.
"""
