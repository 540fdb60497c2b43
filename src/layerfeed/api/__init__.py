"""What `layerfeed` exports, and what the commands call. Start with `auto_model.py`.

These functions check their arguments and return values. Printing is left to `cli`.
"""
