"""What the other folders need of this machine and of a Python environment. Never imports torch."""
