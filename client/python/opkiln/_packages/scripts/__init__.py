"""Files that the target's Python runs by their paths. They import nothing of opkiln."""
