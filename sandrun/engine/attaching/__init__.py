"""`sandrun attach`: from the record of an agent call to its CLI, ready for a person."""
