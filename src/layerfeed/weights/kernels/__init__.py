"""Matrix products that do not need a whole weight at once. Start with `dispatch.py`."""
