"""Holding a reply to a schema, a pattern, some choices or a tool call. Start with `lark.py`.

`lark.py` writes the grammar of a whole reply, with the rule for its answer from `answers.py` and
`schemas.py`. `compiler.py` has llguidance compile it, and `matching.py` follows one reply through
it. Only those last two need llguidance, so they are imported when the first grammar is used.
"""
