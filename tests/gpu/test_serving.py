"""A conversation with a draft on the device, also when its cache is on the host."""

import pytest

from layerfeed.serving.service import Service
from tests.gpu.test_offload import DEEP
from tests.support.checkpoints import reference, write_confident
from tests.support.drafts import forced_trees
from tests.support.engine import assert_greedy, with_room
from tests.support.service import reply_to

pytestmark = pytest.mark.filterwarnings("ignore")


def test_turns_keep_their_cache_as_it_moves_to_the_host(on_gpu, ram_path, monkeypatch):
    folder = write_confident(ram_path, **DEEP | {"num_hidden_layers": 8})
    model = on_gpu(folder, draft=folder, draft_policy=forced_trees())
    memory = with_room(model, waiting=900_000)
    monkeypatch.setattr("layerfeed.serving.service.MemoryEstimate.of", lambda _: memory)
    ids, offloads = list(range(10, 30)), []
    with Service(model) as service:
        for turn in range(3):
            row, completion = reply_to(service, ids, 6, temperature=0)
            assert_greedy([completion], reference(folder), [ids], 5e-3)
            assert row.reused_tokens == (len(ids) - 71 if turn else 0)
            offloads.append(service._threads[service.generating]._engine._cache.store.offloads)
            ids = ids + completion.token_ids + [40 + turn] * 70
    assert (offloads[0], offloads[-1]) == (False, True)
    assert model.feed.stats().tokens_per_pass > 1.5
