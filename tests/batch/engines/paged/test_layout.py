"""Slots and bundles, on any tree of tokens."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from layerfeed.batch.engines.paged.bundles import Bundles, Layout, Span
from layerfeed.batch.engines.paged.gathering import Gatherer
from layerfeed.batch.engines.paged.slots import NO_SLOTS, SlotTable

TOKENS = st.lists(st.integers(0, 2), min_size=1, max_size=9)


@settings(deadline=None, database=None)
@given(st.lists(st.tuples(TOKENS, st.booleans()), max_size=30), st.integers(1, 40))
def test_a_filled_slot_holds_the_token_of_every_row_that_finds_it(steps, limit):
    table, held, content = SlotTable(), [], {}
    for tokens, releases in steps:
        cost, before = table.cost_of(tokens), table.held
        path = table.extend(NO_SLOTS, tokens, limit, shares=True)
        assert table.held == before + cost
        filled = table.filled_length(path)
        for end, slot in enumerate(path.tolist(), 1):
            if end > filled:
                content[slot] = tokens[:end]
            assert content[slot] == tokens[:end]
        assert table.unfilled == len(path) - filled
        table.mark_filled(path)
        held.append((tokens, path))
        assert table.size <= max(limit, table._most_held)
        assert all(content[slots[-1]] == ids for ids, slots in held)
        while releases and held:
            table.release(held.pop(0)[1])
    assert table.held == len({slot for _, path in held for slot in path.tolist()})


@settings(deadline=None, database=None)
@given(
    st.lists(st.tuples(TOKENS, st.integers(0, 8)), min_size=1, max_size=6),
    st.integers(1, 12),
    st.sampled_from([None, 1, 3]),
    st.integers(0, 2),
)
def test_each_token_sees_its_own_row_once_and_nothing_else(rows, width, window, blank):
    table = SlotTable()
    spans = [Span(table.extend(NO_SLOTS, ids, 99, shares=True), n % len(ids)) for ids, n in rows]
    count = len(Layout.choose(spans, 1).key_counts)
    slots, visibility = Bundles(spans, -(-count // width) + blank, width, torch.device("cpu")).keys(
        window
    )
    visible = visibility.mask(torch.float32)[:, 0] == 0
    seen = [
        sorted(keys[each].tolist()) for keys, b in zip(slots, visible, strict=True) for each in b
    ]
    expected = [
        sorted(span.slots[:end][-(window or end) :].tolist())
        for span in spans
        for end in range(span.start + 1, len(span.slots) + 1)
    ]
    assert seen[: len(expected)] == expected
    assert all(padding == expected[-1] for padding in seen[len(expected) :])


def test_rows_share_a_bundle_only_where_they_share_keys():
    def layout(shared):
        own = np.arange(1000, 1000 + 64 * 30).reshape(64, 30)
        rows = [np.concatenate([np.arange(shared), each]) for each in own]
        return Layout.choose([Span(slots, len(slots) - 1) for slots in rows])

    assert layout(0).width == 1
    assert layout(900).padded_keys < 64 * 930 / 10


def test_gathered_keys_stay_for_as_long_as_a_model_holds_them():
    gatherer, states = Gatherer(), torch.arange(24.0).view(4, 2, 3)
    held = gatherer.gather(states, torch.tensor([[3, 1]]))[0, 1]
    address = gatherer.gather(states, torch.tensor([[0, 2]])).data_ptr()
    assert torch.equal(held, states[[3, 1], 1])
    assert gatherer.gather(states, torch.tensor([[2]])).data_ptr() == address
