"""`python -m silotune`, by which one command starts another with the same interpreter."""

from silotune.cli.main import main

if __name__ == "__main__":
    main()
