"""Bytes become the text that was saved, whichever tool saved it."""

import codecs
import io

import pytest

from layerfeed.common import text

MARKS = {
    "plain": (b"", "utf-8"),
    "utf-8 mark": (codecs.BOM_UTF8, "utf-8"),
    "utf-16-le mark": (codecs.BOM_UTF16_LE, "utf-16-le"),
    "utf-16-be mark": (codecs.BOM_UTF16_BE, "utf-16-be"),
}
SHORT = ["", "a", "ab", "abc", "é", "模", "\n"]
WITH_ZEROS = ["\0", "\0\n", "a\0", "\0\na\nb\n", "a\0\nb\n", "\0\0\0\0{}"]
LONGER = ["{% for m in messages %}\r\n", "[PAD]\nĠthe\n🙂\n", "a\rb\x85c\u2028d\nlast"]


def lines_of(data):
    return list(text.decode_lines(io.BufferedReader(io.BytesIO(data))))


@pytest.mark.parametrize("form", MARKS)
def test_text_comes_back_as_it_was_saved(form):
    mark, encoding = MARKS[form]
    for saved in [*SHORT, *WITH_ZEROS, *LONGER]:
        data = mark + saved.encode(encoding)
        assert text.decode(data) == text.decode(bytearray(data)) == saved
        assert lines_of(data) == list(io.StringIO(saved, newline="\n"))


def test_bytes_that_are_not_utf8_spoil_one_line_and_can_be_put_back():
    lines = [b"first\n", "café\n".encode("latin-1"), b"last\n"]
    data = b"".join(lines)
    assert lines_of(data) == ["first\n", "caf\udce9\n", "last\n"]
    assert [text.encode(line) for line in lines_of(data)] == lines
    assert text.encode(text.decode(data)) == data
    assert [text.has_invalid_bytes(line) for line in lines_of(data)] == [False, True, False]
    assert not text.has_invalid_bytes("café 🙂")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_lines_of_joined_files_have_no_marks(encoding):
    assert lines_of("a\n".encode(encoding) + "b\n".encode(encoding)) == ["a\n", "b\n"]


@pytest.mark.parametrize("damage", [b"c", b"\xe9", b"\x80\xdc"])
def test_damaged_utf16_raises(damage):
    data = "ab".encode("utf-16") + damage
    with pytest.raises(UnicodeDecodeError):
        text.decode(data)
    with pytest.raises(UnicodeDecodeError):
        lines_of(data)
    assert text.decode(data, errors="replace") == "ab\ufffd"
