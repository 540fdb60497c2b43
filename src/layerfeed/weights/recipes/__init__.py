"""How each tensor is made from the checkpoint's bytes. Start with `graph.py`."""
