"""Serves the native modules of ColossalAI, DeepSpeed and apex. finder.py is the map."""
