"""Files of every supported format, read into one kind of table."""
