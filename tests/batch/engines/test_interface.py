"""What both engines promise: rows come, go and resume at any step."""

import pytest

from layerfeed.batch.engines.choice import open_engine
from layerfeed.batch.engines.paged.engine import PagedEngine
from layerfeed.batch.engines.threaded.engine import ThreadedEngine
from layerfeed.batch.generating import Generating
from layerfeed.batch.memory.estimate import MemoryEstimate
from layerfeed.batch.rows import Progress
from layerfeed.batch.runner import run_in_order
from layerfeed.models import compat
from tests.support.checkpoints import reference, write_llama, write_tokenizer
from tests.support.engine import ENDLESS, GATED_DELTA, assert_greedy, row
from tests.support.prompts import random_prompts

pytestmark = pytest.mark.filterwarnings("ignore")
PROMPTS = random_prompts(3, 6, 6)


@pytest.fixture(params=[{}, GATED_DELTA, {"kind": "bloom"}], ids=["paged", "recurrent", "threaded"])
def fields(request):
    return request.param


@pytest.fixture
def folder(fields, ram_path):
    write_tokenizer(write_llama(ram_path, **fields))
    return ram_path


def test_rows_come_and_go_and_report_their_tokens(stream, folder, fields):
    model = stream(folder, host_memory="auto")
    engine = open_engine(MemoryEstimate.of(model), Generating(model, ENDLESS), 8)
    is_paged = not fields or (fields is GATED_DELTA and compat.continues_recurrence())
    assert type(engine) is (PagedEngine if is_paged else ThreadedEngine)
    first, endless, late = row(PROMPTS[0], 6), row(PROMPTS[1], 10**6), row(PROMPTS[2], 3)
    never = row(PROMPTS[2], 3)
    tokens, results = {first: [], endless: [], late: []}, {}

    def step():
        for each, new, result in engine.step():
            tokens[each] += new
            if result:
                results[each] = result

    engine.add(first)
    engine.add(endless)
    while not tokens[endless]:
        step()
    engine.add(late)
    engine.add(never)
    engine.cancel(never)
    engine.cancel(endless)
    reported = len(tokens[endless])
    while not engine.is_idle:
        step()
    engine.close()

    assert results.keys() == {first, late}
    assert len(tokens[endless]) == reported
    assert [tokens[each] for each in (first, late)] == [results[r].token_ids for r in (first, late)]
    assert_greedy([results[first], results[late]], reference(folder), PROMPTS[::2])


@pytest.mark.parametrize("scores_lag", [0, 2])
def test_a_row_resumes_with_one_prefill(stream, folder, scores_lag):
    model = stream(folder, host_memory="auto")
    options = {"temperature": 1.5, "seed": 4, "frequency_penalty": 0.5, "logprobs": 2}
    work = Generating(model, ENDLESS | {"no_repeat_ngram_size": 2})
    (whole,) = run_in_order(model, work, [first := row(PROMPTS[0], 9, **options)])
    tokens, scores = first.progress

    resumed, complete = row(PROMPTS[0], 9, **options), row(PROMPTS[0], 9, **options)
    resumed.progress = Progress(tokens[:6], scores[: 6 - scores_lag])
    complete.progress = first.progress
    passes = model.feed.stats().passes
    for found in run_in_order(model, work, [resumed, complete]):
        assert (found.token_ids, found.text) == (whole.token_ids, whole.text)
        assert found.logprobs == pytest.approx(whole.logprobs, abs=1e-4)
    passes_for_scores = bool(scores_lag and work.obstacle)
    assert model.feed.stats().passes - passes == 3 + passes_for_scores
