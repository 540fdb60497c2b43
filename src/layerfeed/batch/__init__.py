"""Many requests that share each read of the model. Start with `runner.py`."""
