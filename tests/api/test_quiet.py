"""The library returns values, and leaves printing to the command line."""

from layerfeed import (
    AutoModel,
    Completion,
    Feed,
    Plan,
    Score,
    Stats,
    generate_batch,
    pack,
    plan,
    score,
)


def test_the_results_have_the_exported_types_and_nothing_is_printed(tiny, tmp_path, capfd):
    pack(tiny, tmp_path / "packed")
    assert isinstance(plan(tiny, device="cpu"), Plan)
    model = AutoModel.from_pretrained(tiny, device="cpu")
    with model.feed as feed:
        assert isinstance(feed, Feed)
        assert isinstance(generate_batch(model, ["Hi"], max_new_tokens=1)[0], Completion)
        assert isinstance(score(model, ["Hi there"])[0], Score)
        assert isinstance(feed.stats(), Stats)
    assert capfd.readouterr() == ("", "")
