"""Pre-quantized checkpoints, with a file for each format. Start with `schemes.py`."""
