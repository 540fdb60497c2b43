"""Packed, cached, quantized, sparse, adapted, batched and drafted at once, from each store."""

import contextlib
import shutil
import uuid
from functools import partial

import fsspec
import peft
import pytest
import torch

from layerfeed import generate_batch, pack, plan, score
from tests.models.loading.test_adapter import write_adapter
from tests.support.checkpoints import IDS, greedy, reference, write_tokenizer
from tests.support.drafts import notices, slow_link
from tests.support.file_server import FileServer
from tests.support.hub_server import HubServer
from tests.support.quantized import MOE, write_fp8

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("all")
    write_tokenizer(base := write_fp8(root / "base", MOE))
    lora = write_adapter(base, root / "lora", target_modules=["q_proj", "o_proj"])
    pack(base, root / "served" / "model")
    shutil.copytree(lora, root / "served" / "lora")
    loaded = peft.PeftModel.from_pretrained(reference(base, dtype=torch.float32), lora)
    return root / "served", loaded


def check_plan(source, options, is_remote):
    """Each budget is put to use, and what is kept in memory is not read for every token."""
    plan_of = partial(plan, source, device="cpu", **options)
    drafted = plan_of()
    assert drafted.kept_on_host > 0
    assert (drafted.kept_on_disk > 0) == is_remote

    # With a draft, the bytes for a token depend on how fast this machine is.
    in_budget = plan_of(draft=None)
    keeping_nothing = plan_of(draft=None, host_memory="min")
    assert 0 < in_budget.bytes_per_token < keeping_nothing.bytes_per_token / 2


@pytest.mark.parametrize("store", ["local", "http", "s3", "hub", "memory"])
def test_everything_at_once(stream, made, store, s3, tmp_path, hub_cache, caplog):
    root, loaded = made
    with contextlib.ExitStack() as servers:
        source, adapter, options = root / "model", root / "lora", {}
        if store == "http":
            url = servers.enter_context(FileServer(root)).url
            source, adapter = f"{url}/model", f"{url}/lora"
        elif store == "s3":
            source, adapter = s3.upload(source), s3.upload(adapter)
        elif store == "hub":
            options["storage_options"] = {"endpoint": servers.enter_context(HubServer(source)).url}
            source = "org/model"
        elif store == "memory":
            url = f"memory://{uuid.uuid4()}"
            fsspec.filesystem("memory").put(str(root), url, recursive=True)
            source, adapter = f"{url}/model", f"{url}/lora"
        options |= {"adapter": adapter, "draft": source, "dtype": "float32", "host_memory": "1MB"}
        options |= {"disk_cache": "500kB", "cache_dir": tmp_path}
        check_plan(source, options, is_remote=store != "local")
        model = stream(source, draft_policy=slow_link(), **options)
        expected = greedy(loaded, IDS, 6)
        assert torch.equal(greedy(model, IDS[:1], 6), expected[:1])
        assert model.feed.stats().passes < 6
        assert notices(caplog) == []
        completions = generate_batch(model, IDS, max_new_tokens=6, min_new_tokens=6)
        assert [each.token_ids for each in completions] == expected[:, -6:].tolist()
        with torch.no_grad():
            loss = loaded(input_ids=IDS, labels=IDS).loss
        found = -torch.tensor([each.logprobs for each in score(model, IDS)]).mean()
        torch.testing.assert_close(found, loss, atol=1e-4, rtol=0)
        assert store == "local" or model.feed.stats().bytes_from_cache
