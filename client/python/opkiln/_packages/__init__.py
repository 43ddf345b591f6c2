"""Packages with native code: judging those that are installed, and building them for this torch."""


class InstallError(Exception):
    """Its text names the cause and the remedy."""
