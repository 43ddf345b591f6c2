"""Judges the installed packages' libraries from their files. Nothing of theirs is run."""
