"""From logits to a row's next token and its scores, in either engine. Start with `reply.py`."""
