"""A packed, cached, quantized and adapted mixture from each store: drafted, served and trained."""

import copy
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import fsspec
import peft
import pytest
import torch

from layerfeed import AutoModel, LayerfeedError, finetune, generate_batch, pack, plan, score
from tests.models.loading.test_adapter import write_adapter
from tests.support.checkpoints import IDS, greedy, reference, write_tokenizer
from tests.support.drafts import notices, slow_link
from tests.support.file_server import FileServer
from tests.support.finetuning import TEXTS, write_rows
from tests.support.hub_server import HubServer
from tests.support.quantized import MOE, write_fp8
from tests.support.serving import serving
from tests.training.test_job import examples_in, mean_loss

pytestmark = pytest.mark.filterwarnings("ignore")
STEPS, LEARNING_RATE = 2, 1e-2


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("all")
    write_tokenizer(base := write_fp8(root / "base", MOE))
    lora = write_adapter(base, root / "lora", target_modules=["q_proj", "o_proj"])
    pack(base, root / "served" / "model")
    shutil.copytree(lora, root / "served" / "lora")
    loaded = peft.PeftModel.from_pretrained(reference(base, dtype=torch.float32), lora)
    return root / "served", loaded


@pytest.fixture(scope="module")
def trained(made, tmp_path_factory):
    """The rows, and the logits after a plain loop has trained the loaded model on them."""
    root, loaded = made
    rows = write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl")
    streamed = AutoModel.from_pretrained(root / "model", device="cpu")
    with streamed.feed:
        examples = examples_in(rows, streamed)
    model = copy.deepcopy(loaded)
    weights = [each.requires_grad_() for name, each in model.named_parameters() if "lora_" in name]
    adamw = torch.optim.AdamW(weights, lr=LEARNING_RATE, weight_decay=0)
    decay = torch.optim.lr_scheduler.LinearLR(adamw, 1, 0, total_iters=STEPS)
    for _ in range(STEPS):
        mean_loss(model, examples).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        adamw.step()
        adamw.zero_grad()
        decay.step()
    with torch.no_grad():
        logits = model(input_ids=IDS).logits
        assert not torch.allclose(logits, loaded(input_ids=IDS).logits, atol=0.05)
    return rows, logits


@pytest.fixture(params=["local", "http", "s3", "gcs", "azure", "hub", "memory"])
def store(request):
    return request.param


@pytest.fixture
def placed(made, store, request, tmp_path, hub_cache):
    """The source, the options, and a place for an output, which is in the store if it takes one."""
    root, _ = made
    source, output = root / "model", tmp_path / "output"
    options = {"adapter": root / "lora", "dtype": "float32", "host_memory": "1MB"}
    options |= {"disk_cache": "500kB", "cache_dir": tmp_path / "cache"}
    if store == "local":
        yield source, options, output
    elif store == "http":
        with FileServer(root) as server:
            yield f"{server.url}/model", options | {"adapter": f"{server.url}/lora"}, output
    elif store == "hub":
        with HubServer(source) as hub:
            yield "org/model", options | hub.options, output
    elif store == "memory":
        url = f"memory://{uuid.uuid4()}"
        fsspec.filesystem("memory").put(str(root), url, recursive=True)
        yield f"{url}/model", options | {"adapter": f"{url}/lora"}, f"{url}/output"
    else:
        cloud = request.getfixturevalue(store)
        url = cloud.upload(source)
        options["adapter"] = cloud.upload(root / "lora")
        if store != "s3":  # Its endpoint is in the environment.
            options["storage_options"] = cloud.options
        yield url, options, url.replace("/model", "/output")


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


def check_calls(model, loaded, caplog):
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


def check_server(model, loaded):
    """A lone request, which takes the draft, and then two at once."""
    texts = model.tokenizer.batch_decode(greedy(loaded, IDS, 6)[:, -6:], skip_special_tokens=True)
    with serving(model) as endpoint, ThreadPoolExecutor(2) as pool:
        create = partial(endpoint.client.completions.create, model="any", temperature=0)

        def complete(ids):
            return create(prompt=ids.tolist(), max_tokens=6).choices[0].text

        before = model.feed.stats().passes
        assert complete(IDS[0]) == texts[0]
        assert model.feed.stats().passes - before < 6
        assert list(pool.map(complete, IDS)) == texts


def test_everything_at_once(stream, made, store, placed, caplog):
    _, loaded = made
    source, options, _ = placed
    check_plan(source, options | {"draft": source}, is_remote=store != "local")
    model = stream(source, draft=source, draft_policy=slow_link(), **options)
    check_calls(model, loaded, caplog)
    check_server(model, loaded)
    assert store == "local" or model.feed.stats().bytes_from_cache


def test_training_and_then_opening_its_adapter(stream, trained, placed):
    rows, expected = trained
    source, options, output = placed
    job = {"learning_rate": LEARNING_RATE, "epochs": STEPS, "rows_per_step": len(TEXTS)}
    with pytest.raises(LayerfeedError, match="finetune takes none"):
        finetune(source, rows, output, device="cpu", draft=source, **job, **options)
    finetune(source, rows, output, device="cpu", **job, **options)
    model = stream(source, **options | {"adapter": output})
    torch.testing.assert_close(model(input_ids=IDS).logits, expected, atol=1e-3, rtol=0)
