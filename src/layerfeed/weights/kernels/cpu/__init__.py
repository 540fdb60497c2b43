"""Kernels for the CPU, generated from a matrix's encoding. Start with `products.py`."""
