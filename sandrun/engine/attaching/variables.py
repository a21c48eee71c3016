# SHIM
# ruff: noqa
# fmt: off
