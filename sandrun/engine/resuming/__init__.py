"""What an attempt takes over from earlier ones."""
