"""The formats that can be written. Start with `interface.py`."""
