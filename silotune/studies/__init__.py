"""Whatever needs every site's files in one place: exact evaluation, and comparisons."""
