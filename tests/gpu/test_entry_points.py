"""Each function and command, on `cuda` and on `cuda:1`."""

import json
import os
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers

from layerfeed import LayerfeedError, generate_batch, plan, score
from layerfeed.batch.generation import generate_within
from layerfeed.batch.scoring import score_within
from layerfeed.cli.main import main
from layerfeed.ray import Predictor
from tests import simulated_cuda
from tests.batch.test_generation import LISTS, alone, assert_right_scores
from tests.models.loading.test_model_kinds import llava, mllama, t5
from tests.support.checkpoints import IDS, assert_right, greedy, reference, write_llama
from tests.support.engine import with_room
from tests.support.file_server import FileServer
from tests.support.threads import at_once

ROOT = Path(__file__).parents[2]


@pytest.fixture(params=["cuda:0", "cuda:1"])
def device(request):
    if torch.device(request.param).index >= torch.cuda.device_count():
        pytest.skip("there is one GPU")
    return request.param


@pytest.mark.hub
def test_the_capital_of_france():
    if not simulated_cuda.is_loaded():  # Machines with a GPU are often kept off the network.
        try:
            socket.getaddrinfo("huggingface.co", 443)
        except OSError:
            pytest.skip("the Hub cannot be reached")
    runner = ["tests.simulated_cuda"] if simulated_cuda.is_loaded() else []
    command = [sys.executable, "-m", *runner, "layerfeed", "generate"]
    command += ["HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"]
    command += ["--device", "cuda", "--device-memory", "100MB"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "The capital of France is Paris.\n"), done.stderr
    assert "blocking copies" not in done.stderr


def test_auto_chooses_the_gpu(stream, tiny):
    model = stream(tiny, device="auto", host_memory="auto")
    assert model.device == torch.device("cuda", 0)
    assert_right(model, tiny)
    assert model.cuda().to("cuda:0") is model


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3},
        {"do_sample": True, "top_p": 0.9},
        {"cache_implementation": "static", "disable_compile": True},
        {"prefill_chunk_size": 5},
    ],
    ids=str,
)
def test_generate(on_gpu, tiny, device, options):
    results = []
    for model in (on_gpu(tiny, device=device, exact=True), reference(tiny).to(device)):
        torch.manual_seed(0)
        results.append(greedy(model, **options))
    assert torch.equal(*results)


def test_batches_and_scores(on_gpu, tiny, device):
    model, loaded = on_gpu(tiny, device=device), reference(tiny)
    memory = with_room(model, tokens_at_once=200)
    assert_right_scores(score_within(model, LISTS[:20], memory), loaded, LISTS[:20])
    completions = generate_within(model, LISTS[:20], 3, {}, memory)
    assert [each.token_ids for each in completions] == [alone(loaded, i, 3) for i in LISTS[:20]]
    assert model.feed.stats().passes == 4
    sampling = {"max_new_tokens": 3, "top_p": 0.9, "seed": 1}
    on_cpu = generate_batch(on_gpu(tiny, device="cpu"), LISTS[:5], **sampling)
    assert generate_batch(model, LISTS[:5], **sampling) == on_cpu


def test_threads_on_streams_of_their_own(on_gpu, tiny, device):
    model, prompts = on_gpu(tiny, device=device, exact=True), [IDS[:1, :n] for n in (3, 12, 7)]
    torch.cuda.synchronize(device)

    def call(ids):
        with torch.cuda.stream(torch.cuda.Stream(device)):
            return greedy(model, ids).tolist()

    futures = at_once(model, [partial(call, ids) for ids in prompts])
    loaded = reference(tiny).to(device)
    assert [each.result() for each in futures] == [greedy(loaded, ids).tolist() for ids in prompts]


def test_the_commands(tiny, device, tmp_path, capsys):
    rows = [
        {"custom_id": n, "url": "/v1/completions", "body": {"prompt": "ab" * n, "max_tokens": 3}}
        for n in range(1, 9)
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    outputs = []
    for where in (device, "cpu"):
        options, out = ["--device", where, "--device-memory", "300kB"], tmp_path / where
        trace = tmp_path / f"{where}.json"
        assert main(["generate", str(tiny), "Hi", "-n", "5", "--trace", str(trace), *options]) == 0
        assert ('"cat": "transfer"' in trace.read_text()) == (where != "cpu")
        assert main(["batch", str(tiny), f"-i{tmp_path}/in.jsonl", f"-o{out}", *options]) == 0
        saved = map(json.loads, out.read_text().splitlines())
        texts = {row["custom_id"]: row["response"]["body"]["choices"] for row in saved}
        outputs.append((capsys.readouterr().out, texts))
    assert outputs[0] == outputs[1]
    assert main(["plan", str(tiny), "--device", device, "--device-memory", "300kB", "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)
    assert planned["device"] == device
    assert 0 < planned["kept_on_device"] < planned["device_bytes"] <= 300_000


def test_the_predictor_for_ray(tiny, device):
    texts = []
    for where in (device, "cpu"):
        predictor = Predictor(tiny, device=where, device_memory="min", max_new_tokens=4)
        with predictor._model.feed:
            texts.append(list(predictor({"prompt": ["One", "Two words"]})["generated_text"]))
    assert texts[0] == texts[1]


def test_a_remote_source_with_a_disk_cache(on_gpu, tiny, tmp_path):
    with FileServer(tiny) as server:
        model = on_gpu(server.url, host_memory="300kB", disk_cache="300kB", cache_dir=tmp_path)
        for _ in range(2):
            assert_right(model, tiny)
        assert model.feed.stats().bytes_from_cache


def test_a_packed_source(on_gpu, tiny, tmp_path):
    pytest.importorskip("zstandard")
    assert main(["pack", str(tiny), str(tmp_path / "packed")]) == 0
    assert_right(on_gpu(tmp_path / "packed", host_memory="400kB"), tiny)


@pytest.mark.parametrize("where", ["cpu", "cuda:0", "cuda:1"])
def test_transformers_pipeline(on_gpu, tiny, where):
    if where == "cuda:1" and torch.cuda.device_count() < 2:
        pytest.skip("there is one GPU")
    model = on_gpu(tiny, device=where)
    make = partial(transformers.pipeline, "text-generation", tokenizer=model.tokenizer)
    found, expected = (
        make(model=each, device=model.device)("Hi", max_new_tokens=4, do_sample=False)
        for each in (model, reference(tiny))
    )
    assert found == expected
    if where != "cuda:0":
        with pytest.raises(LayerfeedError, match=r"pass device=model\.device"):
            make(model=model)


def test_lm_eval(on_gpu, tiny):
    pytest.importorskip("lm_eval")
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    model = on_gpu(tiny, exact=True)
    requests = [Instance("loglikelihood", {}, (f"{n} + {n} =", " four"), n) for n in range(4)]
    found, expected = (
        HFLM(each, tokenizer=model.tokenizer, batch_size=2).loglikelihood(requests)
        for each in (model, reference(tiny).cuda())
    )
    assert found == expected


@pytest.mark.parametrize("make", [llava, t5, mllama])
def test_models_with_an_encoder(on_gpu, tmp_path, make):
    loaded, inputs, _ = make(tmp_path)
    inputs = {name: tensor.cuda() for name, tensor in inputs.items()}
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    found, expected = (
        each.generate(**inputs, **options).logits for each in (on_gpu(tmp_path), loaded.cuda())
    )
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_nothing_touches_the_first_gpu_when_the_second_computes(on_gpu, tmp_path, simulator):
    """Triton launches on the thread's current device, and any use of a GPU takes memory there."""
    folder, current = write_llama(tmp_path, kind="mixtral", dtype=torch.bfloat16), set()
    options = {"device": "cuda:1", "device_memory": "300kB", "draft": "lookup"}
    plan(folder, **options)
    model = on_gpu(folder, **options)
    model.model.norm.register_forward_hook(lambda *_: current.add(torch.cuda.current_device()))
    greedy(model, IDS[:1])
    model(input_ids=IDS.repeat(1, 12).to(model.device))
    score(model, LISTS[:3])
    with pytest.raises(IndexError):
        model(input_ids=torch.tensor([[999]], device=model.device))
    model.feed.close()
    assert current == {1}
    assert simulator.state.devices_used == 0b10
    assert torch.cuda.current_device() == 0


def test_ctrl_c_in_a_pass_and_the_next_call_is_right(on_gpu, tiny):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = on_gpu(tiny, host_memory="400kB", device_memory="300kB")
    for layer in model.model.layers:
        with layer.mlp.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            model(input_ids=IDS.cuda())
        assert_right(model, tiny)


def test_compression(stream, tiny, ram_path, device):
    """The copy is made on the CPU, whichever device is to run it."""
    pytest.importorskip("compressed_tensors")
    options = {"compression": "4bit", "cache_dir": ram_path, "device_memory": "min"}
    model = stream(tiny, device=device, **options)
    (made,) = ram_path.glob("*/*/config.json")
    expected = stream(made.parent, exact=True)(IDS).logits
    torch.testing.assert_close(model(IDS.to(device)).logits.cpu(), expected, rtol=0, atol=1e-4)
