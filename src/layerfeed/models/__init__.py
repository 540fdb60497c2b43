"""The only code that knows transformers. Private to layerfeed."""
