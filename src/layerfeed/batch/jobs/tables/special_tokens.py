"""Keeping the text of a cell from being read as a chat's special tokens."""

import re
from collections import defaultdict

from transformers import PreTrainedTokenizerBase

_ZERO_WIDTH_SPACE = "\u200b"
_BRACKETS = ("<", "[")


class SpecialTokens:
    """A cell that held `<|im_end|>` would end the user's turn, and could go on as the system."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        endings = defaultdict(list)  # By first character, since there may be thousands.
        for token in _texts_of(tokenizer):
            if token.strip() and token[1:]:
                endings[token[0]].append(re.escape(token[1:]))
        starts = [f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in endings.items()]
        self._start = re.compile("|".join(starts)) if starts else None

    def broken_up(self, cell: str) -> str:
        """The cell with a zero-width space in each special token, which makes it plain text."""
        return self._start.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", cell) if self._start else cell


def _texts_of(tokenizer: PreTrainedTokenizerBase) -> set[str]:
    """Some tokenizers do not mark the tokens of their template as special."""
    template = str(tokenizer.chat_template)
    texts = set(tokenizer.all_special_tokens)
    for token in getattr(tokenizer, "added_tokens_decoder", {}).values():
        if token.special or (token.content.startswith(_BRACKETS) and token.content in template):
            texts.add(token.content)
    return texts
