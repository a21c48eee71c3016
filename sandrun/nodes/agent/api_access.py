# SHIM
# ruff: noqa
# fmt: off
from sandrun.nodes.agent.in_sandbox import with_api_hosts as with_api_hosts  # SHIM
