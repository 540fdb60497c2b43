"""Opening and running transformers' models with streamed weights. Start with `open.py`."""
