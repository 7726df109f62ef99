"""Runs the command line as ``python -m skimpute``."""

from skimpute.cli import main

if __name__ == "__main__":
    main()
