"""The command line. This is the only code that exits.

`app` lists the commands and loads only the module of the one that is asked for. Commands that need the same code
share a module.
"""
