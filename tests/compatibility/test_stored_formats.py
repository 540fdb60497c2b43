"""What earlier commits stored still opens. A fixture here is never written again by later code."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch

from layerfeed import finetune, pack, quantize
from layerfeed.cli.main import main
from tests.support.checkpoints import IDS, reference, reference_logits, write_tokenizer
from tests.support.finetuning import weights_of
from tests.support.hub_server import HubServer

FIXTURES = Path(__file__).parents[1] / "fixtures"
PACKED_SHA256 = "0db301e1bcf10158e4cba66eab8ec8310a91e98145782c645bb62ced5529f3fc"
EVERY_TOKEN = torch.arange(32)[None]  # So that each row of the cached model's embedding is read.


def test_a_packed_copy_opens_verifies_and_unpacks(stream, tmp_path, capsys):
    packed = FIXTURES / "packed-v1"
    pack(packed, tmp_path, unpack=True)
    weights = (tmp_path / "model.safetensors").read_bytes()
    assert hashlib.sha256(weights).hexdigest() == PACKED_SHA256
    assert torch.equal(stream(packed, exact=True)(IDS).logits, reference_logits(tmp_path))
    assert main(["verify", str(packed)]) == 0
    assert "match" in capsys.readouterr().out


def test_an_unfinished_batch_resumes_and_keeps_its_rows(tmp_path):
    job = FIXTURES / "batch-v1"
    output = Path(shutil.copy(job / "out.jsonl", tmp_path))
    model = shutil.copytree(FIXTURES / "quantized" / "gptq", tmp_path / "model")
    write_tokenizer(model)
    assert main(["batch", str(model), "-i", str(job / "in.jsonl"), "-o", str(output)]) == 0
    *kept, added = output.read_text().splitlines()
    assert kept == (job / "out.jsonl").read_text().splitlines()  # With their times of creation.
    row = json.loads(added)
    assert row["custom_id"] == "r2"
    assert row["response"]["body"]["choices"][0]["text"] == "TK"  # What the release answers.


@pytest.fixture
def archive(tmp_path):
    """A model, and the disk cache that was filled by reading it from a Hub and from S3."""
    shutil.unpack_archive(FIXTURES / "disk-cache-v1" / "cache.zip", tmp_path / "archive")
    return tmp_path / "archive"


def check_served_from_the_cache(stream, source, archive, **options):
    expected = reference_logits(archive / "model", EVERY_TOKEN)
    entries = sorted(archive.rglob("*.range"))
    options |= {"disk_cache": "10MB", "cache_dir": archive / "cache", "exact": True}
    for host_memory in ("auto", "min"):
        model = stream(source, host_memory=host_memory, **options)
        opened = model.feed.stats()
        assert torch.equal(model(EVERY_TOKEN).logits, expected)
        stats = model.feed.stats()
        assert stats.bytes_from_cache >= sum(weight.nbytes for weight in model.parameters())
        assert (stats.requests, stats.bytes_read) == (opened.requests, opened.bytes_read)
    assert sorted(archive.rglob("*.range")) == entries


def test_a_disk_cache_of_a_hub_model_serves_every_weight(stream, archive, tmp_path, hub_cache):
    """The Hub's copy has only zeros after its header, so no weight can have come from there."""
    hollow = shutil.copytree(archive / "model", tmp_path / "hollow")
    data = (hollow / "model.safetensors").read_bytes()
    header_end = 8 + int.from_bytes(data[:8], "little")
    (hollow / "model.safetensors").write_bytes(data[:header_end].ljust(len(data), b"\0"))
    with HubServer(hollow) as hub:
        check_served_from_the_cache(stream, "org/model", archive, **hub.options)


def test_a_disk_cache_of_an_s3_model_serves_every_weight(stream, archive, s3):
    source = s3.upload(archive / "model", bucket="released")  # The name is part of the key.
    check_served_from_the_cache(stream, source, archive)


def test_quantized_copies_are_reused_and_resumed(stream, tmp_path, hub_cache, caplog):
    shutil.unpack_archive(FIXTURES / "quantized-v1" / "copies.zip", tmp_path)
    (finished,) = [path.parent for path in tmp_path.glob("cache/*/*/config.json")]
    expected = reference_logits(finished, EVERY_TOKEN)
    shards = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("model-*.safetensors")}
    options = {"compression": "4bit", "cache_dir": tmp_path / "cache", "exact": True}

    offline = stream("org/model", local_files_only=True, **options)
    assert torch.equal(offline(EVERY_TOKEN).logits, expected)
    with HubServer(tmp_path / "model") as hub:
        online = stream("org/model", **options, **hub.options)
        assert torch.equal(online(EVERY_TOKEN).logits, expected)
        assert "lossy" not in caplog.text
        quantize("org/model", tmp_path / "unfinished", max_shard_size="10KB", **hub.options)
    # The shards that are written now may be rounded in another way than the finished copy's.
    resumed = reference(tmp_path / "unfinished")
    for name, weight in reference(tmp_path / "model").named_parameters():
        moved = (resumed.get_parameter(name) - weight).float().norm() / weight.float().norm()
        assert 0.08 < moved < 0.11 if "_proj" in name else moved == 0
    assert shards == {path: path.stat().st_mtime_ns for path in shards}


def test_a_fine_tuning_job_resumes_and_a_finished_one_is_known(tmp_path, capsys):
    shutil.unpack_archive(FIXTURES / "finetune-v1" / "job.zip", tmp_path)
    options = {"rank": 2, "learning_rate": 1e-2, "epochs": 2, "rows_per_step": 2, "device": "cpu"}
    outputs = tmp_path / "unfinished", tmp_path / "finished"
    for output, message in zip(outputs, ["Resuming after step 4", "is finished"], strict=True):
        finetune(tmp_path / "model", tmp_path / "rows.jsonl", output, **options)
        assert message in capsys.readouterr().err
    torch.testing.assert_close(*map(weights_of, outputs), rtol=0, atol=1e-4)
