"""A store that fails while the server runs."""

import json

import openai
import pytest

from tests.support.checkpoints import write_llama
from tests.support.file_server import Response
from tests.support.serving import serving

ONCE = {"model": "any", "prompt": "Once", "max_tokens": 3}


def test_a_fault_of_the_store_is_a_503_after_which_it_recovers(stream, server, caplog):
    url = server.url.replace("://", "://user:secret@") + "?signature=secret"
    with serving(stream(url)) as served:
        expected = served.client.completions.create(**ONCE).choices
        server.fail(1000, lambda *_: Response(403))
        for streams in (False, True):
            with pytest.raises(openai.InternalServerError, match=server.url) as raised:
                list(served.client.completions.create(**ONCE, stream=streams))
            assert (raised.value.status_code, raised.value.code) == (503, "unavailable")
            assert "secret" not in str(raised.value)
        server.fail(0, None)
        assert served.client.completions.create(**ONCE).choices == expected
        assert served.send("/health").status == 200
        assert [model.id for model in served.client.models.list()] == [server.url]
    assert "A request failed with 503" in caplog.text
    assert "secret" not in caplog.text


def test_a_checkpoint_that_has_changed_fails_the_health_check(stream, server):
    with serving(stream(server.url)) as served:
        write_llama(server.folder, shard_size="200KB", seed=1)
        for _ in range(2):
            response = served.send("/v1/completions", ONCE)
            assert response.status == 503
            assert "two versions are never mixed" in json.loads(response.data)["error"]["message"]
        health = served.send("/health")
    assert health.status == 503
    assert server.url.encode() not in health.data
