"""Accelerators: choosing one, its memory, and copies to it. Start with `interface.py`."""
