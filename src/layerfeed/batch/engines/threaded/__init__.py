"""The engine for any model: micro-batches, each in a thread of its own. Start with `engine.py`.

`admission.py` groups rows into micro-batches that fit in memory.
"""
