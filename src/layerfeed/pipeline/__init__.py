"""Tensors in time: reading ahead within a memory budget. Private to layerfeed."""
