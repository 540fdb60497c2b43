import subprocess
import sys
from pathlib import Path

import pytest
import torch

from layerfeed import LayerfeedError
from layerfeed.common.sizes import parse_size
from tests.support.checkpoints import IDS, assert_right, reference


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("4GB", 4 * 10**9),
        ("512 MiB", 512 * 2**20),
        (" 1.5gb\n", 1_500_000_000),
        ("8.2\u00a0MB", 8_200_000),
        ("2G", 2 * 10**9),
        ("1Ti", 2**40),
        ("123", 123),
        (4e9, 4 * 10**9),
    ],
)
def test_sizes(text, size):
    assert parse_size(text, "host_memory") == size


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"host_memory": bad}, "not a size") for bad in ("lots", "-1GB", "1,5GB", "", -1, True)),
        ({"host_memory": float("nan")}, "not a size"),
        ({"device_memory": "4 GX"}, "device_memory"),
        ({"dtype": "int8"}, "dtype"),
        ({"device": "gpu"}, "no device"),
        ({"device": "cuda:99"}, "CUDA"),
        ({"device_map": {"model": 0, "lm_head": 1}}, "device_map"),
        ({"host_memroy": "1GB"}, "Did you mean 'host_memory'"),
        ({"num_key_value_head": 2}, "Did you mean 'num_key_value_heads'"),
        ({"trust_remote_code": "false"}, "True or False"),
        ({"attn_implementation": "nonsense"}, "nonsense"),
        ({"use_safetensors": "yes"}, "True or False"),
        ({"use_kernels": True}, "not supported"),
        ({"disk_cache": "plenty"}, "disk_cache"),
        ({"compression": "3bit"}, "4bit"),
    ],
    ids=str,
)
def test_bad_arguments(stream, tiny, options, message):
    with pytest.raises(LayerfeedError, match=message):
        stream(tiny, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"device": -1, "low_cpu_mem_usage": True, "use_kernels": False, "use_auth_token": None},
        {"device": torch.device("cpu"), "device_map": {"": "cpu"}, "torch_dtype": torch.float32},
        {"device_map": "balanced", "offload_folder": "unused"},
    ],
)
def test_arguments_that_transformers_users_pass(stream, tiny, options):
    assert_right(stream(None, pretrained_model_name_or_path=tiny, **options), tiny)


def test_revision_of_a_url_is_not_ignored(stream):
    with pytest.raises(LayerfeedError, match="Hub repositories"):
        stream("memory://model", revision="v2")


def test_airllm_program(stream, copy, tmp_path, capsys):
    before = {path: path.read_bytes() for path in copy.iterdir()}
    with pytest.warns(UserWarning, match="does not need") as said:
        model = stream(
            str(copy),
            hf_token="unused",
            prefetching=False,
            profiling_mode=True,
            compression=None,
            layer_shards_saving_path=tmp_path / "shards",
            max_seq_len=4,
            delete_original=True,
        )
    assert len(said) == 1
    for name in ("layer_shards_saving_path", "max_seq_len", "delete_original"):
        assert name in str(said[0].message)
    options = {"max_new_tokens": 3, "use_cache": True}
    output = model.generate(IDS, return_dict_in_generate=True, **options)
    assert torch.equal(output.sequences, reference(copy).generate(IDS, **options))
    assert "3 passes" in capsys.readouterr().err
    assert not (tmp_path / "shards").exists()
    assert {path: path.read_bytes() for path in copy.iterdir()} == before


def test_a_folder_wins_over_a_hub_name(stream, copy, monkeypatch):
    (copy.parent / "org").mkdir()
    folder = copy.rename(copy.parent / "org" / "name")
    monkeypatch.chdir(copy.parent)
    model = stream("org/name")
    monkeypatch.chdir(Path.home())
    assert_right(model, folder)


def test_subfolder_and_file_url(stream, copy):
    assert_right(stream(copy.parent, subfolder="./copy/"), copy)
    assert_right(stream(copy.as_uri()), copy)
    with pytest.raises(LayerfeedError, match="subfolder='copy'"):
        stream(copy.parent)


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        (
            "import layerfeed, layerfeed.storage, layerfeed.cli.main",
            "torch s3fs fsspec huggingface_hub",
        ),
        ("import layerfeed.pipeline.pipeline", "transformers s3fs"),
        ("from layerfeed import AutoModel", "s3fs aiobotocore"),
    ],
)
def test_libraries_are_imported_only_when_used(code, absent):
    check = f"import sys; {code}; print([m for m in {absent.split()} if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "[]"
