"""Reading the packed format, which is a checkpoint compressed without loss.

Start with `store.py`. docs/formats.md specifies the bytes.
"""
