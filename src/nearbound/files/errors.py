"""Errors about files."""


class BadFile(ValueError):
    """A saved file that is not whole, or not one that this release can read."""
