"""The bytes of single tokens, and where each is in a text."""

import pytest
from transformers import AutoTokenizer

from layerfeed.batch.tokens.spelling import Spelling
from tests.support.scripts import like_llama_2


@pytest.mark.parametrize(
    ("kind", "pieces", "offsets"),
    [
        ("bytes", [b"<s>", b"a", b"\xc3", b"\xa9", b" ", b"a"], [0, 0, 1, 1, 2, 3]),
        ("pieces", [b"<s>", b" a", b"\xc3", b"\xa9", b" a"], [0, 0, 1, 1, 2]),
    ],
)
def test_parts_of_characters_and_leading_spaces(tiny, kind, pieces, offsets):
    tokenizer = AutoTokenizer.from_pretrained(tiny) if kind == "bytes" else like_llama_2()
    spelling = Spelling(tokenizer)
    ids = [tokenizer.bos_token_id, *tokenizer.encode("aé a")]
    assert [spelling.bytes_of(number) for number in ids] == pieces
    assert spelling.offsets(ids, "aé a", skips_special=True) == offsets
    assert spelling.bytes_of(len(tokenizer)) == b""
