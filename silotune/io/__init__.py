"""Reading and writing files, decoding text, and logging."""
