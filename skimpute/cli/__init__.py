"""The ``skimpute`` command. Nothing heavy is imported until a command runs, so help is instant."""

from skimpute.cli._main import main

__all__ = ["main"]
