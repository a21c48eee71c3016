# SHIM
# ruff: noqa
# fmt: off
from sandrun.nodes.agent.in_sandbox import inner_sandbox_error as inner_sandbox_error  # SHIM
