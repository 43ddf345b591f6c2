"""Stand-ins for frameworks' native modules. _hooks/finder.py says which import gets which."""
