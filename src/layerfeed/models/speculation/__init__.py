"""Speculative decoding: several tokens for each pass, and the same text.

Start with `speculator.py`.
"""
