"""The command line: a module a command. The only code that exits."""
