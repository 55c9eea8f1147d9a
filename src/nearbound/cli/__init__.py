"""The command line. Each command is a thin caller of the library, and imports it only when it runs."""

from nearbound.cli.app import main

__all__ = ["main"]
