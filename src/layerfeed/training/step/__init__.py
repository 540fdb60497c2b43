"""The loss and the gradients of a step's rows, for two reads of the model.

Start with `backprop.py`.
"""
