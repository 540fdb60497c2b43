"""`--help` is quick, and each example in it runs."""

import io
import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from layerfeed.cli.main import main, make_parser
from tests.support.serving import running

COMMANDS = re.findall(r"^    (\w+) ", make_parser().format_help(), re.MULTILINE)


def example_in_help(capsys, *command):
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--help"])
    _, example = capsys.readouterr().out.split("\nexample:\n")
    program, *arguments = shlex.split(example)
    assert program == "layerfeed"
    return arguments


@pytest.fixture
def workplace(tmp_path, hub_cache, monkeypatch):
    """A working folder with the examples' requests, and with caches of its own."""
    request = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "Once"}}
    (tmp_path / "in.jsonl").write_text(json.dumps(request))
    (tmp_path / "train.jsonl").write_text(json.dumps({"text": "Once upon a time"}))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.StringIO())  # For `chat`.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", "http://127.0.0.1:9")
    return tmp_path


def test_the_program_lists_its_commands_and_shows_the_first_example(capsys):
    assert (
        " ".join(COMMANDS) == "generate chat batch serve finetune plan quantize pack verify cache"
    )
    assert example_in_help(capsys) == example_in_help(capsys, "generate")


@pytest.mark.parametrize("command", [name for name in COMMANDS if name != "cache"])
def test_the_example_runs(command, workplace, tiny, capsys):
    arguments = example_in_help(capsys, command)
    name, hub_model = arguments[:2]
    assert name == command
    shutil.copytree(tiny, workplace / hub_model)  # A folder wins over a name on the Hub.
    if command == "serve":
        with running(arguments) as served:
            assert served.send("/v1/completions", {"prompt": "Once"}).status == 200
    else:
        assert main(arguments) == 0


def test_the_example_of_cache_runs(workplace, tiny, s3, capsys):
    arguments = example_in_help(capsys, "cache")
    source = arguments[-1]
    bucket, folder = source.removeprefix("s3://").split("/")
    s3.client.create_bucket(Bucket=bucket)
    for path in tiny.iterdir():
        s3.put(bucket, f"{folder}/{path.name}", path.read_bytes())
    assert main(["generate", source, "Hi", "-n", "1", "--disk-cache", "10MB"]) == 0
    assert list(workplace.rglob("*.range"))
    assert main(arguments) == 0
    assert not list(workplace.rglob("*.range"))


def options_of(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    usage, _ = capsys.readouterr().out.split("\n\n", 1)
    return set(re.findall(r"\[(-[\w-]+)", usage))


@pytest.mark.parametrize("command", sorted({*COMMANDS} - {"quantize", "pack", "verify", "cache"}))
def test_a_command_that_opens_a_model_takes_the_options_of_generate(command, capsys):
    of_a_reply = {"-n", "--raw", "--system", "--sample", "--temperature", "--top-p", "--top-k"}
    expected = options_of(capsys, "generate") - of_a_reply - {"--seed"}
    assert {"--revision", "--host-memory", "--draft", "--trace"} < expected
    of_no_use = {"finetune": {"--draft", "--trace"}, "plan": {"--progress", "--trace"}}
    assert expected - options_of(capsys, command) == of_no_use.get(command, set())


def test_a_batch_saves_its_timeline(workplace, tiny):
    arguments = ["batch", str(tiny), "-i", "in.jsonl", "-o", "out.jsonl", "--trace", "trace.json"]
    assert main(arguments) == 0
    assert '"pass 1"' in (workplace / "trace.json").read_text()


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "layerfeed", "generate", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--host-memory" in result.stdout
    imported = re.findall(r"\| +(\S+)$", result.stderr, re.MULTILINE)
    assert "layerfeed.cli.main" in imported
    assert "torch" not in imported
