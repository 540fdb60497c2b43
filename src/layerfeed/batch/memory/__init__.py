"""The memory that a batch takes beside the weights, and what is free. Start with `estimate.py`."""
