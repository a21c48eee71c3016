"""`once_per`: a `for_each` whose items are remembered across runs. A workflow without it loads none of this."""
