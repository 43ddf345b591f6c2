"""Gets a CUDA toolkit without root. docs/packages.md describes the result."""


class ToolkitError(Exception):
    """Its message names the cause and the remedy."""
