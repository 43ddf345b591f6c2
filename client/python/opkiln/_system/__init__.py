"""What the other folders need of this machine and of a Python environment. Never imports torch."""

import os

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
BINARY = os.path.join(PACKAGE, "bin", "opkiln")
