"""Many prompts that share each read of the model. Start with `runner.py`.

`prompts.py` turns what users give into tokens, with `messages.py` and `chat_template.py` for chats.
`replies.py` turns new tokens into a reply, and `reasoning.py` parts that from its reasoning.
`generation.py` and `scoring.py` turn prompts into rows, and say what to do with a few of them.
`admission.py` groups the rows into micro-batches that fit in memory, and the runner runs those.
"""
