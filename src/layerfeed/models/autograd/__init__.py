"""What a model needs for a backward pass, and for the usual training tools.

Start with `recompute.py`.
"""
