"""A run as one HTML file that needs nothing else. Code outside this package uses only `page`."""
