"""LayerNorm and RMSNorm as functions, beneath the modules of _norm.py."""
