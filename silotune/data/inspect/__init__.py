"""What `check` and `init` find in a file, for whoever holds it."""
