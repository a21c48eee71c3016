# SHIM
# ruff: noqa
# fmt: off
from sandrun.nodes.agent.stream_log import STUB_FILE as STUB_FILE  # SHIM
from sandrun.nodes.agent.stream_log import read_messages as read_messages  # SHIM
from sandrun.nodes.agent.stream_log import messages_in as messages_in  # SHIM
from sandrun.nodes.agent.stream_log import plain_messages as plain_messages  # SHIM
