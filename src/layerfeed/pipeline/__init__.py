"""Bytes in time: reading ahead within a memory budget. It knows nothing of transformers.

Start with `pipeline.py`.
"""
