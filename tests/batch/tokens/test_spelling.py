"""The bytes of single tokens, and where each is in a text."""

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from layerfeed.batch.tokens.spelling import Spelling


def like_llama_2():
    pieces = ["<s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    core = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    core.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")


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
