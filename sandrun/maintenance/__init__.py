"""`doctor` and `clean`, which look after the machine and run no workflow."""
