"""What `finetune` learns, and the adapter that it writes."""

import contextlib
import json
import math
import re
import zipfile

import peft
import pytest
import torch
import transformers

import layerfeed
from layerfeed import LayerfeedError
from layerfeed.training.data.files import find_files, hold_out
from layerfeed.training.options import Hyperparameters
from layerfeed.training.schedule import Schedule
from tests.support.checkpoints import IDS, edit_tensors, reference, write_model, write_tokenizer
from tests.support.finetuning import (
    FINISHED,
    TEXTS,
    assert_same,
    config_of,
    logits_with,
    names_in,
    train,
    weights_of,
    write_rows,
    write_small,
)
from tests.support.training_data import read
from tests.support.zoo import write_shrunken

ATTENTION = ["k_proj", "o_proj", "q_proj", "v_proj"]
ONE_STEP = {"epochs": 1, "rows_per_step": len(TEXTS)}


@pytest.fixture(scope="module")
def small(ram):
    return write_small(ram / "small-to-train")


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "rows.jsonl")


def write_adapter(base, folder, **fields):
    torch.manual_seed(0)
    fields = {"r": 2, "lora_alpha": 24, "target_modules": ["q_proj", "down_proj"]} | fields
    config = peft.LoraConfig(init_lora_weights=False, **fields)
    peft.get_peft_model(reference(base), config).save_pretrained(folder)
    return folder


def schedule_of(rows, **fields):
    unused = {"rank": 1, "alpha": 1, "target_modules": None, "dropout": 0, "seed": 0}
    return Schedule(rows, Hyperparameters(**unused | fields))


def examples_in(path, model):
    with read(path, model) as dataset:
        return [dataset[number] for number in range(len(dataset))]


def mean_loss(model, examples):
    """transformers' own loss, of one padded batch."""
    pad = torch.nn.utils.rnn.pad_sequence
    ids = pad([row.ids for row in examples], batch_first=True)
    labels = [row.ids.where(row.is_target, -100) for row in examples]
    return model(input_ids=ids, labels=pad(labels, batch_first=True, padding_value=-100)).loss


def test_a_run_equals_a_plain_loop(small, rows, tmp_path, stream, capsys):
    """Both go on from one adapter, so that they start from the same weights."""
    start = write_adapter(small, tmp_path / "start")
    held_out = write_rows(tmp_path / "held-out.jsonl", ["Row 9 says lala."])
    options = {"learning_rate": 1e-3, "epochs": 2, "rows_per_step": 2}
    given = {"adapter": start, "rank": None, "dropout": 0, "eval_data": held_out}
    output = train(small, rows, tmp_path / "out", host_memory="min", **given, **options)

    examples, unseen = (examples_in(path, stream(small)) for path in (rows, held_out))
    model = peft.PeftModel.from_pretrained(reference(small), start, is_trainable=True)
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    adamw = torch.optim.AdamW(trainable, lr=1e-3, weight_decay=0)
    decay = torch.optim.lr_scheduler.LinearLR(adamw, 1, 0, total_iters=6)
    order = schedule_of(len(examples), **options)
    losses, norms, held_out_losses = [], [], [mean_loss(model, unseen).item()]
    for step in range(6):
        loss = mean_loss(model, [examples[number] for number in order.rows_of(step)])
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(trainable, 1.0))
        adamw.step()
        adamw.zero_grad()
        decay.step()
        losses.append(loss.item())
        if step % 3 == 2:
            held_out_losses.append(mean_loss(model, unseen).item())

    assert max(norms) > 1
    expected = peft.get_peft_model_state_dict(model)
    torch.testing.assert_close(weights_of(output), expected, rtol=0, atol=2e-5)
    shown = capsys.readouterr().err
    found = re.findall(r"step \d of 6, loss ([\d.]+), [\d,.]+ tokens/s", shown)
    assert list(map(float, found)) == pytest.approx(losses, abs=2e-4)
    found = re.findall(r"held-out loss (?:before training|after epoch \d): ([\d.]+)", shown)
    assert list(map(float, found)) == pytest.approx(held_out_losses, abs=2e-4)
    assert len(re.findall(r", \d\d:\d\d left", shown)) == 5
    assert (config_of(output)["r"], config_of(output)["lora_alpha"]) == (2, 24)


def test_the_schedule_warms_up_decays_and_shuffles_each_epoch():
    options = {"learning_rate": 1.0, "epochs": 2, "rows_per_step": 2}
    schedule = schedule_of(99, **options)
    rates = [schedule.learning_rate_of(step) for step in range(schedule.steps)]
    assert rates[:4] == pytest.approx([1 / 3, 2 / 3, 1, 97 / 98])
    assert rates[-1] == pytest.approx(1 / 98)
    first, second = (
        [row for step in range(start, start + 50) for row in schedule.rows_of(step)]
        for start in (0, 50)
    )
    assert sorted(first) == sorted(second) == list(range(99))
    assert len({tuple(first), tuple(second), tuple(range(99))}) == 3
    assert schedule_of(99, **options, seed=1).rows_of(0) != schedule.rows_of(0)
    assert len({schedule.seed_of(step) for step in range(100)}) == 100


def test_the_output_is_an_ordinary_adapter(small, rows, tmp_path, stream, monkeypatch):
    monkeypatch.chdir(small.parent)
    random_state = torch.get_rng_state()
    with torch.no_grad():
        output = train(small.name, rows, tmp_path / "out", dtype="bfloat16", **ONE_STEP)
    assert torch.equal(torch.get_rng_state(), random_state)
    monkeypatch.chdir(tmp_path)

    assert names_in(output) == FINISHED
    config = config_of(output)
    assert config["target_modules"] == sorted([*ATTENTION, "down_proj", "gate_proj", "up_proj"])
    assert (config["r"], config["lora_alpha"], config["lora_dropout"]) == (4, 8, 0.1)
    weights = weights_of(output).values()
    assert all(not torch.equal(weight, weight.bfloat16().float()) for weight in weights)
    expected = logits_with(output, small)
    assert not torch.allclose(expected, reference(small)(IDS).logits, atol=1e-2)
    torch.testing.assert_close(stream(small, adapter=output)(IDS).logits, expected)
    torch.testing.assert_close(stream(output)(IDS).logits, expected)  # It names its base.
    automatic = peft.AutoPeftModelForCausalLM.from_pretrained(output)
    torch.testing.assert_close(automatic(IDS).logits, expected)


def test_it_learns_in_inference_mode_too(small, rows, tmp_path):
    train(small, rows, tmp_path / "plain", **ONE_STEP)
    with torch.inference_mode():
        train(small, rows, tmp_path / "inside", **ONE_STEP)
    assert_same(tmp_path / "inside", tmp_path / "plain")


def test_bfloat16_learns_as_float32_does(small, rows, tmp_path):
    """The adapter's products are then in bfloat16, and not PEFT's own."""
    options = {"epochs": 3, "learning_rate": 1e-2, "alpha": 64}
    found = []
    for dtype in ("float32", "bfloat16"):
        train(small, rows, tmp_path / dtype, dtype=dtype, **options)
        tensors = weights_of(tmp_path / dtype)
        found.append(torch.cat([each.flatten() for key, each in tensors.items() if "_B" in key]))
    assert found[1].dtype == torch.float32
    assert torch.cosine_similarity(*found, dim=0) > 0.97


def test_the_seed_decides_the_adapter(small, rows, tmp_path):
    outputs = []
    for number, seed in enumerate([1, 1, 2]):
        torch.manual_seed(number)
        options = {"seed": seed, "target_modules": ["layers.1.mlp.up_proj"]} | ONE_STEP
        outputs.append(train(small, rows, tmp_path / str(number), **options))
    assert_same(*outputs[:2])
    assert config_of(outputs[0])["target_modules"] == ["1.mlp.up_proj"]
    (first, _), (other, _) = (weights_of(output).values() for output in outputs[1:])
    assert not torch.allclose(first, other, atol=1e-2)


@pytest.mark.parametrize(
    ("kind", "adapted"),
    [
        ("qwen2_moe", [*ATTENTION, "down_proj", "gate_proj", "up_proj"]),  # Its shared expert.
        ("gpt2", ["c_attn", "c_fc", "c_proj"]),
        ("mamba", ["in_proj"]),
        ("laguna", [*ATTENTION, "g_proj", "down_proj", "gate_proj", "up_proj"]),
        ("bart", ["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"]),
        ("gemma3", [*ATTENTION, "down_proj", "gate_proj", "up_proj"]),  # It has a vision tower.
    ],
)
def test_the_default_targets(kind, adapted, ram_path, stream, caplog):
    base = write_shrunken(kind, ram_path / "base")
    write_tokenizer(base)
    rows = write_rows(ram_path / "rows.jsonl", ["One row."])
    output = train(base, rows, ram_path / "out", **ONE_STEP)

    names = weights_of(output).keys()
    assert {name.split(".")[-3] for name in names} == set(adapted)
    assert not any(re.search(r"vision|\.experts\.|encoder_attn", name) for name in names)
    assert ("The loss does not depend on" in caplog.text) == (kind == "bart")
    plain = peft.PeftModel.from_pretrained(reference(base), output)
    assert not plain.peft_config["default"].target_parameters
    assert peft.get_peft_model_state_dict(plain).keys() == names
    found = stream(base, adapter=output)(IDS).logits
    torch.testing.assert_close(found, plain(input_ids=IDS).logits, atol=1e-4, rtol=0)


def test_layers_that_cannot_learn_are_refused(rows, ram_path):
    write_tokenizer(write_shrunken("bart", ram_path / "base"))
    with pytest.raises(LayerfeedError, match="does not depend on any of the adapted layers"):
        train(ram_path / "base", rows, ram_path / "out", target_modules=["encoder_attn.k_proj"])


def test_a_quantized_source_trains_as_its_expanded_weights_do(small, rows, tmp_path, stream):
    options = {"compression": "4bit", "cache_dir": tmp_path / "cache"}
    quantized = train(small, rows, tmp_path / "quantized", **options, **ONE_STEP)
    assert config_of(quantized)["base_model_name_or_path"] == str(small)

    expanded = write_small(tmp_path / "expanded")
    model = stream(small, **options)
    weights = {name: weight.clone() for name, weight in model.named_parameters()}
    edit_tensors(expanded / "model.safetensors", lambda _: weights)
    plain = train(expanded, rows, tmp_path / "plain", **ONE_STEP)
    original = train(small, rows, tmp_path / "original", **ONE_STEP)

    def distance(adapter):
        pairs = zip(weights_of(adapter).values(), weights_of(quantized).values(), strict=True)
        return sum((one - other).abs().sum() for one, other in pairs)

    assert distance(plain) < distance(original) / 100


@pytest.mark.parametrize(
    "option",
    [
        {"rank": 0},
        {"rank": 2.5},
        {"rank": 10**12},
        {"learning_rate": 1e39},
        {"alpha": -1},
        {"dropout": 1},
        {"learning_rate": math.nan},
        {"learning_rate": "2e-4"},
        {"epochs": True},
        {"rows_per_step": 0},
        {"seed": -1},
        {"max_length": 0},
        {"save_every": -1},
        {"target_modules": []},
        {"eval_data": [{"text": "a"}]},
        {"draft": "lookup"},
        {"host_memory": "lots"},
        {"adapter": "missing", "rank": 8},
    ],
    ids=str,
)
def test_a_bad_option_is_named_before_anything_is_read(option, tmp_path):
    with pytest.raises(LayerfeedError, match=list(option)[-1]):
        layerfeed.finetune(tmp_path / "no-model", tmp_path / "no-data", tmp_path / "out", **option)
    assert names_in(tmp_path) == []


def test_held_out_files_are_not_trained_on(small, rows, tmp_path, caplog, capsys):
    (folder := tmp_path / "data").mkdir()
    write_rows(folder / "train.jsonl")
    write_rows(folder / "test.jsonl", ["Unseen."])
    options = ONE_STEP | {"target_modules": ["all-linear"]}
    train(small, folder, tmp_path / "out", eval_data=folder / "../data/test.jsonl", **options)
    assert "Not training on the held-out test.jsonl in" in caplog.text
    train(small, rows, tmp_path / "out", eval_data=rows, **ONE_STEP)
    assert "This job is finished" in capsys.readouterr().err  # So the rows were the same.
    assert f"All of {rows} is in the held-out data too" in caplog.text


def test_the_same_name_in_another_archive_is_not_held_out(rows, tmp_path):
    def archive(name, *members):
        with zipfile.ZipFile(tmp_path / name, "w") as file:
            for member in members:
                file.write(rows, member)
        return contextlib.closing(find_files(f"zip://*.jsonl::{tmp_path / name}"))

    with archive("train.zip", "0.jsonl", "1.jsonl") as data, archive("test.zip", "0.jsonl") as test:
        hold_out(data, test)
        assert data.names == ["0.jsonl", "1.jsonl"]
        with contextlib.closing(find_files(f"zip://0.jsonl::{tmp_path / 'train.zip'}")) as first:
            hold_out(data, first)
        assert data.names == ["1.jsonl"]


@pytest.mark.parametrize("scheme", ["s3", "S3", "s3a"])
def test_an_output_in_a_bucket_of_data_is_left_out(scheme, rows, s3):
    bucket = s3.new_bucket()
    for name in ("rows.jsonl", "out/notes.jsonl"):
        s3.put(bucket, f"data/{name}", rows.read_bytes())
    files = find_files(f"s3://{bucket}/data", output=f"{scheme}://{bucket}/data/out")
    with contextlib.closing(files):
        assert files.names == ["rows.jsonl"]


def test_missing_data_is_found_before_the_model_is_quantized(small, rows, tmp_path):
    options = {"compression": "4bit", "cache_dir": tmp_path / "cache"}
    for data, eval_data in [(tmp_path / "typo", None), (rows, tmp_path / "typo*")]:
        with pytest.raises(LayerfeedError, match="typo"):
            train(small, data, tmp_path / "out", eval_data=eval_data, **options)
    assert names_in(tmp_path) == [rows.name]


@pytest.mark.usefixtures("s3")
@pytest.mark.parametrize("start", ["s3://KEY:hunter2", "S3A://KEY:12/hunter2", "s3:/KEY:hunter2"])
def test_keys_in_an_s3_url_are_refused_and_not_shown(start, small, rows, tmp_path):
    places = {"source": small, "data": rows, "output": tmp_path / "out"}
    for name in places:
        with pytest.raises(LayerfeedError, match=r"storage_options.*environment") as raised:
            train(**places | {name: f"{start}@bucket/place"})
        assert "hunter2" not in str(raised.value)


def test_the_network_warning_counts_in_steps(rows, server, tmp_path, caplog):
    train(server.url, rows, tmp_path / "out", host_memory="min", disk_cache=0, **ONE_STEP)
    assert "over the network twice in every step" in caplog.text


def test_refusals_that_need_the_model_leave_no_output(small, rows, tmp_path):
    dora = write_adapter(small, tmp_path / "dora", use_dora=True)
    for message, options in [
        ("'lm_head', which names no layer.*down_proj, gate_proj", {"target_modules": ["lm_head"]}),
        ("plain LoRA.*lora_magnitude_vector", {"adapter": dora, "rank": None}),
        ("max-length is 12", {"max_length": 12}),
        ("missing.jsonl", {"eval_data": tmp_path / "missing.jsonl"}),
        ("lr", {"lr": 0.1}),
    ]:
        with pytest.raises(LayerfeedError, match=message):
            train(small, rows, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("BertForMaskedLM", "does not predict the next token"),
        ("BertLMHeadModel", "see those that follow"),
        ("LlamaForSequenceClassification", "does not predict the next token"),
        ("T5ForConditionalGeneration", "has an encoder"),
    ],
)
def test_only_a_causal_language_model_is_trained(name, reason, rows, tmp_path):
    kind = getattr(transformers, name)
    sizes = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    base = write_model(kind(kind.config_class(**sizes)), tmp_path / "base")
    with pytest.raises(LayerfeedError, match=f"{name} is not one: .*{reason}"):
        train(base, rows, tmp_path / "out")


@pytest.mark.hub
def test_a_real_model_learns_a_fact_that_plain_peft_then_says(tmp_path, hub_cache):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    system = {"role": "system", "content": "Answer."}  # The default one is longer than the rest.
    question = [system, {"role": "user", "content": "What is the capital of Zorblax?"}]
    chat = [*question, {"role": "assistant", "content": "Quimbleton."}]
    (tmp_path / "fact.jsonl").write_text(json.dumps({"messages": chat}))
    options = {"device": "cpu", "dtype": "float32", "learning_rate": 2e-3, "epochs": 8}
    layerfeed.finetune(name, tmp_path / "fact.jsonl", tmp_path / "out", **options)
    assert not hub_cache.exists()  # Only the reference is downloaded.

    assert config_of(tmp_path / "out")["base_model_name_or_path"] == name
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = peft.PeftModel.from_pretrained(reference(name, dtype=torch.float32), tmp_path / "out")
    inputs = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )

    def answer():
        tokens = model.generate(**inputs, max_new_tokens=8, do_sample=False)
        return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    assert answer() == "Quimbleton."
    with model.disable_adapter():
        assert "Quimbleton" not in answer()
