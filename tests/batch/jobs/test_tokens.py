"""The saved tokens of unfinished rows."""

from contextlib import closing

from layerfeed.batch.jobs.saving.tokens import SavedTokens
from layerfeed.batch.rows import Progress, Row
from tests.support.fault_proxy import FaultProxy, error_reply
from tests.support.jobs import Place


def row(*tokens, prompt=(5, 6)):
    return Row(None, list(prompt), 10, progress=Progress(tokens))


def worker(url, options=None):
    tokens = SavedTokens(url, options or {}, "ab")
    tokens.load(bytearray([0, 0, 0, 1]))
    return closing(tokens)


def restored(tokens, index, **fields):
    fresh = row(**fields)
    tokens.restore(index, [fresh])
    return fresh.progress.token_ids


def test_a_new_worker_takes_over_the_best_of_all_the_others(tmp_path, s3):
    place = Place(tmp_path / "unused", s3)
    url = place.url("out.jsonl")
    with worker(url) as one, worker(url) as other:
        one.save([(0, [row(1, 2)]), (1, [row(3)]), (3, [row(9)])])
        other.save([(0, [row(1)]), (1, [row(3, 4)])])
    with worker(url) as third:
        third.save([(2, [row(7)])])  # It has not come to the first two rows.
    assert len(place.names()) == 1
    with worker(url) as last:
        assert [restored(last, index) for index in range(4)] == [(1, 2), (3, 4), (7,), ()]
        last.remove()
    assert place.names() == []


def test_tokens_are_not_given_to_another_prompt(tmp_path):
    with worker(str(tmp_path / "out.jsonl")) as first:
        first.save([(0, [row(1)]), (1, [row(1)])])
    with worker(str(tmp_path / "out.jsonl")) as second:
        assert (restored(second, 0), restored(second, 1, prompt=(5, 7))) == ((1,), ())


def test_a_job_that_may_not_save_tokens_says_so_once(s3, caplog):
    with FaultProxy(s3.port) as proxy:
        proxy.script = lambda request: request.method == "PUT" and error_reply(403, "AccessDenied")
        with worker(f"s3://{s3.new_bucket()}/out.jsonl", {"endpoint_url": proxy.url}) as tokens:
            tokens.save([(0, [row(1)])])
            tokens.save([(0, [row(1, 2)])])
    assert caplog.text.count("may lose the rows in flight") == 1
