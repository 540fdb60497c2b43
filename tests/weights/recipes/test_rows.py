"""The recipe of some rows gives those rows, from their bytes alone."""

import pytest
import torch

from layerfeed.storage import FileInfo
from layerfeed.storage.extents import Extent
from layerfeed.weights.recipes.evaluation import Evaluator
from layerfeed.weights.recipes.graph import Stored, extents_of
from layerfeed.weights.recipes.recording import Placeholder
from layerfeed.weights.recipes.rows import each_row, rows_of

VALUES = torch.arange(2 * 8 * 6, dtype=torch.float32).view(2, 8, 6)
BYTES = VALUES.flatten().view(torch.uint8)
FILE = FileInfo("data", len(BYTES), "1")
ROW = 6 * 4
evaluate = Evaluator(lambda extent: BYTES[extent.offset : extent.end], torch.device("cpu"))

# What a loader may do to two stored matrices, and the stored rows in one row of the result.
BY_ROWS = {
    "as stored": (lambda a, b: a, 1),
    "cast": (lambda a, b: a.half(), 1),
    "scaled in place": (lambda a, b: a.mul_(2), 1),
    "one above the other": (lambda a, b: torch.cat([a, b]), 1),
    "side by side": (lambda a, b: torch.cat([a, b], 1), 2),
    "stacked": (lambda a, b: torch.stack([a, b, a]), 8),
    "stacked and transposed": (lambda a, b: torch.stack([a, b, a]).transpose(1, 2), 8),
    "stacks side by side": (
        lambda a, b: torch.cat([torch.stack([a, b, a]), torch.stack([b, a, b.mul(2)])], 1),
        16,
    ),
    "split": (lambda a, b: torch.cat([a, b]).split([5, 11])[1], 1),
}
ONLY_WHOLE = {
    "transposed": lambda a, b: a.T,
    "summed down the columns": lambda a, b: a.cumsum(0),
    "partly changed": lambda a, b: (a[0].zero_(), a)[1],
}


def recipe_of(make):
    meta = torch.empty(8, 6, device="meta")
    stored = [Stored(Extent(FILE, start, 8 * ROW), meta) for start in (0, 8 * ROW)]
    return make(*(Placeholder.of(each, read_now=None) for each in stored)).recipe


@pytest.mark.parametrize("name", BY_ROWS)
def test_some_rows(name):
    make, stored_rows = BY_ROWS[name]
    recipe, expected = recipe_of(make), make(*VALUES.clone())
    for start in range(len(expected)):
        for stop in range(start + 1, len(expected) + 1):
            rows = rows_of(recipe, start, stop)
            assert torch.equal(evaluate(rows), expected[start:stop])
            if stop - start < len(expected):
                read = sum(extent.size for extent in extents_of(rows))
                assert read == (stop - start) * stored_rows * ROW


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("name", BY_ROWS)
def test_each_row(name, exact):
    make, stored_rows = BY_ROWS[name]
    rows = each_row(recipe_of(make), exact=exact)
    for row, expected in zip(rows, make(*VALUES.clone()).split(1), strict=True):
        assert torch.equal(evaluate(row), expected)
        assert row.meta.shape == expected.shape
        assert sum(extent.size for extent in extents_of(row)) == stored_rows * ROW


@pytest.mark.parametrize("name", ONLY_WHOLE)
def test_rows_that_need_the_others(name):
    recipe = recipe_of(ONLY_WHOLE[name])
    assert rows_of(recipe, 1, 3) is None
    assert each_row(recipe, exact=False) is None
    assert torch.equal(evaluate(recipe), ONLY_WHOLE[name](*VALUES.clone()))
