"""Events and records in, text out. The only code that prints."""
