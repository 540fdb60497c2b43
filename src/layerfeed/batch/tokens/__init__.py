"""From prompts to tokens, and from tokens to replies. Start with `prompts.py`.

`prompts.py` turns what users give into tokens, with `messages.py` and `chat_template.py` for chats.
`replies.py` turns new tokens into a reply, and `reasoning.py` parts that from its reasoning.
`markers.py` knows what stands around the reasoning, and `spelling.py` the bytes of each token.
"""
