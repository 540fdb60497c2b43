"""The bytes of single tokens, which may be only a part of a character."""

import codecs
import re
from collections.abc import Iterable

from transformers import PreTrainedTokenizerBase

_PART_OF_A_CHARACTER = "\ufffd"
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level tokenizer writes a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF_SYMBOL = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + number): byte for number, byte in enumerate(_UNPRINTABLE)
}


class Spelling:
    """Spells the tokens of one tokenizer as they are in the middle of a text."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        added = getattr(tokenizer, "added_tokens_decoder", {})
        self.special_ids = {number for number, token in added.items() if token.special}
        self._size = len(tokenizer)
        # Some tokenizers drop the space of a text's first token, so each is decoded after a word.
        self._word: list[int] = tokenizer.encode("a", add_special_tokens=False)
        self._word_size = len(self._decode(self._word))
        self._known = {number: str(added[number]).encode() for number in self.special_ids}

    def bytes_of(self, token_id: int) -> bytes:
        """The token's bytes. It has none if it is one that only the model has."""
        if token_id not in self._known:
            self._known[token_id] = self._spell(token_id) if token_id < self._size else b""
        return self._known[token_id]

    def offsets(self, token_ids: Iterable[int], text: str, *, skips_special: bool) -> list[int]:
        """For each token, the index of the character in which it starts in its decoded `text`.

        A token that the text leaves out gets the index of whatever follows it.
        """
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        spelled = ""
        offsets = []
        for token_id in token_ids:
            is_skipped = skips_special and token_id in self.special_ids
            data = b"" if is_skipped else self.bytes_of(token_id)
            spelled += decoder.decode(data[:1])
            is_within_character = bool(decoder.getstate()[0])
            has_written_first = bool(data) and not is_within_character
            offsets.append(len(spelled) - has_written_first)
            spelled += decoder.decode(data[1:])
        dropped_spaces = max(0, _leading_spaces(spelled) - _leading_spaces(text))
        return [min(max(0, offset - dropped_spaces), len(text)) for offset in offsets]

    def _spell(self, token_id: int) -> bytes:
        text = self._decode([*self._word, token_id])[self._word_size :]
        if _PART_OF_A_CHARACTER not in text:
            return text.encode()
        piece = str(self._tokenizer.convert_ids_to_tokens(token_id))
        fallback = _BYTE_FALLBACK.fullmatch(piece)
        if fallback:
            return bytes.fromhex(fallback[1])
        if all(symbol in _BYTE_OF_SYMBOL for symbol in piece):
            return bytes(_BYTE_OF_SYMBOL[symbol] for symbol in piece)
        return text.encode()

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def is_byte_fallback(tokenizer: PreTrainedTokenizerBase, token_id: int) -> bool:
    """Whether the token stands for one byte of a character that the vocabulary lacks."""
    return bool(_BYTE_FALLBACK.fullmatch(str(tokenizer.convert_ids_to_tokens(token_id))))


def _leading_spaces(text: str) -> int:
    return len(text) - len(text.lstrip(" "))
