"""Quantized products of several tokens, by instructions for bfloat16. Start with `call.py`."""
