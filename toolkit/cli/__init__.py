"""The `opgauge` command. A subcommand imports torch or pandas only once it is called."""

from toolkit.cli.program import main

__all__ = ["main"]
