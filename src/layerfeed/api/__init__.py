"""What `layerfeed` exports. It returns values and prints nothing. Start with `auto_model.py`."""
