"""Training data: from the rows of a user's files to tokens, and which of them the loss covers.

Start with `dataset.py`.
"""
