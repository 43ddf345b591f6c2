"""Gets a CUDA toolkit without root. docs/packages.md describes the result."""

from opkiln._system.messages import UserError


class ToolkitError(UserError):
    pass
