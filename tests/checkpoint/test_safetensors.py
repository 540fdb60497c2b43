"""Our header parser against the reference library."""

import asyncio
import contextlib
import json
import math
import tracemalloc

import pytest
import safetensors
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from layerfeed import LayerfeedError
from layerfeed.checkpoint import index
from layerfeed.checkpoint.json_files import MAX_JSON_BYTES
from layerfeed.checkpoint.safetensors import read_safetensors
from layerfeed.storage.backends.local import LocalStore
from layerfeed.storage.extents import read_bytes
from tests.support.checkpoints import write_llama

SEEDED = settings(
    max_examples=400, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
BYTES = {"BOOL": 1, "U8": 1, "I8": 1, "F8_E4M3": 1, "F8_E5M2": 1, "I16": 2, "U16": 2, "F16": 2}
BYTES |= {"BF16": 2, "I32": 4, "U32": 4, "F32": 4, "I64": 8, "U64": 8, "F64": 8}
names = st.text(max_size=6).filter(lambda name: name != "__metadata__")
tensors = st.tuples(st.sampled_from(sorted(BYTES)), st.lists(st.integers(0, 4), max_size=3))
junk = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 300)
    | st.sampled_from([2**63, 2**64, 1.0, "F32", ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=2),
    max_leaves=4,
)


@st.composite
def files(draw):
    header, end = {}, 0
    for name, (dtype, shape) in draw(
        st.dictionaries(names, tensors, min_size=1, max_size=5)
    ).items():
        span = [end, end := end + BYTES[dtype] * math.prod(shape)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": span}
    if draw(st.booleans()):
        header["__metadata__"] = draw(st.none() | st.dictionaries(names, names, max_size=2))
    return dict(draw(st.permutations(list(header.items())))), draw(
        st.binary(min_size=end, max_size=end)
    )


def assemble(header, data, padding=0, **style):
    text = json.dumps(header, **style).encode() + b" " * padding
    return len(text).to_bytes(8, "little") + text + data


def ours(folder, content=None):
    async def read():
        store = LocalStore(folder)
        try:
            table = await read_safetensors(store, await store.stat("x.safetensors"))
            return {
                name: (list(entry.shape), bytes(await read_bytes(store, *entry.extent)))
                for name, entry in table.items()
            }
        finally:
            await store.aclose()

    if content is not None:
        (folder / "x.safetensors").write_bytes(content)
    return asyncio.run(read())


def theirs(content):
    return {name: (t["shape"], bytes(t["data"])) for name, t in safetensors.deserialize(content)}


def verdicts(folder, content):
    """Our tensors and the reference library's, with None for a parser that refuses the file."""
    our_tensors = their_tensors = None
    with contextlib.suppress(LayerfeedError):
        our_tensors = ours(folder, content)
    with contextlib.suppress(safetensors.SafetensorError):
        their_tensors = theirs(content)
    return our_tensors, their_tensors


def check_verdict(folder, content):
    """Both take the file and give the same tensors, or both refuse it, or we differ on purpose."""
    our_tensors, their_tensors = verdicts(folder, content)
    if our_tensors is None and their_tensors is not None:
        assert reasons_to_be_stricter(content), "We refuse a file that the reference takes."
    else:
        assert our_tensors == their_tensors


def reasons_to_be_stricter(content):
    """The keys of `STRICTER` that apply to a file which the reference library takes."""
    reasons = set()

    def note_duplicates(pairs):
        if len(dict(pairs)) < len(pairs):
            reasons.add("duplicate key")
        return dict(pairs)

    length = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + length], object_pairs_hook=note_duplicates)
    header.pop("__metadata__", None)
    for about in header.values():
        if isinstance(about, list) or isinstance(about["dtype"], dict):
            reasons.add("another JSON form")
        elif math.prod(filter(None, about["shape"])) >= 2**58:  # 2**64 bits, at 64 bits each.
            reasons.add("huge and empty")
        elif about["dtype"] == "F4" and about["shape"][-1] % 2:
            reasons.add("odd 4-bit columns")
    return reasons


@SEEDED
@given(files(), st.integers(0, 9), st.booleans(), st.none() | st.just(1))
def test_valid_files_give_the_same_bytes(tmp_path, file, padding, escape, indent):
    content = assemble(*file, padding, ensure_ascii=escape, indent=indent)
    assert ours(tmp_path, content) == theirs(content)
    assert not reasons_to_be_stricter(content)


@SEEDED
@given(files(), st.data())
def test_mutated_bytes(tmp_path, file, data):
    content = bytearray(assemble(*file))
    for _ in range(data.draw(st.integers(1, 2))):
        at = data.draw(st.integers(0, len(content) - len(file[1]) - 1))
        content[at] = data.draw(st.sampled_from(b'0129-.e ,:"[]{}\\\0\xff') | st.integers(0, 255))
    check_verdict(tmp_path, bytes(content))


@SEEDED
@given(files(), st.data())
def test_mutated_fields(tmp_path, file, data):
    header, name = file[0], data.draw(st.sampled_from(sorted(file[0])))
    field = data.draw(st.sampled_from([None, "dtype", "shape", "data_offsets", "extra"]))
    value = data.draw(junk)
    header[name] = (header[name] or {}) | {field: value} if field else value
    check_verdict(tmp_path, assemble(header, file[1]))


def entry(start, end, shape):
    return {"dtype": "U8", "shape": shape, "data_offsets": [start, end]}


EMPTY = entry(0, 0, [0])
# The files that the reference library takes and we refuse, each with our message.
STRICTER = {
    # It keeps the last of the two, so other tools may see other weights in the same file.
    "duplicate key": [
        (assemble({"a": EMPTY, "b": EMPTY}, b"").replace(b'"b"', b'"a"'), "duplicate"),
    ],
    # Its JSON library also reads a record from a list and a name from an object. The format's
    # description has neither, and no writer makes them.
    "another JSON form": [
        (assemble({"a": ["U8", [0], [0, 0]]}, b""), "no valid shape"),
        (assemble({"a": EMPTY | {"dtype": {"U8": None}}}, b""), "unknown dtype"),
    ],
    # A size of zero makes any other size fit in the file, but not in torch's 64-bit integers.
    "huge and empty": [
        (assemble({"a": entry(0, 0, [0, 2**63])}, b""), "no valid shape"),
        (assemble({"a": entry(0, 0, [2**62, 0]) | {"dtype": "F32"}}, b""), "out of range"),
    ],
    # torch holds 4-bit floats in pairs along the last dimension.
    "odd 4-bit columns": [
        (assemble({"a": entry(0, 1, [2, 1]) | {"dtype": "F4"}}, bytes(1)), "odd number"),
    ],
}
# The values that we take and it refuses, in a field that neither reads. They exceed the limits of
# its JSON library, and have no bearing on the tensors.
LAXER = {"a number beyond float64": 10**400, "deep nesting": json.loads("[" * 200 + "]" * 200)}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (assemble({"a": entry(0, 4, [4]), "b": entry(2, 6, [4])}, bytes(6)), "overlap"),
        (assemble({"a": entry(2, 6, [4])}, bytes(6)), "gap"),
        (assemble({"a": entry(0, 2**40, [2**40])}, bytes(4)), "truncated"),
        (assemble({"a": entry(0, 4, [4])}, bytes(5)), "after its last tensor"),
        (assemble({"a": entry(0, 0, [2**62] * 9 + [0])}, b""), "out of range"),
        (assemble({"a": EMPTY | {"shapf": [0]}}, b"").replace(b"shapf", b"shape"), "duplicate"),
        (assemble({"a": EMPTY | {"x": math.nan}}, b""), "NaN"),
        (assemble({"a": entry(0, 0, [10])}, b"").replace(b"[10]", b"[-0]"), "shape"),
        (assemble({"\ud800": EMPTY}, b""), "surrogate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(tmp_path, content, message):
    with pytest.raises(LayerfeedError, match=rf"x\.safetensors.*{message}"):
        ours(tmp_path, content)
    with pytest.raises(safetensors.SafetensorError):
        theirs(content)


@pytest.mark.parametrize("reason", STRICTER)
def test_where_we_are_stricter_on_purpose(tmp_path, reason):
    for content, message in STRICTER[reason]:
        with pytest.raises(LayerfeedError, match=rf"x\.safetensors.*{message}"):
            ours(tmp_path, content)
        assert list(theirs(content)) == ["a"]
        assert reasons_to_be_stricter(content) == {reason}


@pytest.mark.parametrize("case", LAXER)
def test_where_we_are_laxer_on_purpose(tmp_path, case):
    content = assemble({"a": EMPTY | {"unread": LAXER[case]}}, b"")
    assert verdicts(tmp_path, content) == ({"a": ([0], b"")}, None)


@pytest.mark.parametrize(("length", "start"), [(100_000_001, b"{"), (99_000_000, b"\0")])
def test_a_huge_header_is_refused_unread(tmp_path, length, start):
    with (tmp_path / "x.safetensors").open("wb") as file:
        file.write(length.to_bytes(8, "little") + start)
        file.truncate(length + 100)
    tracemalloc.start()
    try:
        with pytest.raises(LayerfeedError, match="header"):
            ours(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


def test_a_huge_index_is_refused_unread(stream, copy):
    with (copy / "model.safetensors.index.json").open("ab") as file:
        file.truncate(MAX_JSON_BYTES + 1)
    with pytest.raises(LayerfeedError, match="limit of 200 MB"):
        stream(copy)


@pytest.mark.parametrize("shard_size", ["1GB", "200KB"])
def test_too_many_tensors(stream, tmp_path, monkeypatch, shard_size):
    monkeypatch.setattr(index, "MAX_TENSORS", 20)
    with pytest.raises(LayerfeedError, match="limit of 20"):
        stream(write_llama(tmp_path, shard_size=shard_size))
