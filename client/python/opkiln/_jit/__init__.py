"""Other compilers, served from the store: one module for each."""
