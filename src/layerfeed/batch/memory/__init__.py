"""How much memory a batch takes beside the weights, and how much it has. Start with `room.py`."""
