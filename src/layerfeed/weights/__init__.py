"""Streamed parameters for any `nn.Module`. It knows nothing of transformers.

Start with `streamed.py`, and then `provider.py`.
"""
