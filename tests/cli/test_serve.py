"""`layerfeed serve`: its options, and how it ends."""

import json
import signal
import socket
import subprocess
import sys

import pytest

from layerfeed.cli.main import main
from tests.support.file_server import silence
from tests.support.serving import Endpoint, finish, running

ONCE = {"prompt": "Once", "max_tokens": 2}


def test_the_options_reach_the_server_and_the_model(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("LAYERFEED_API_KEY", "sesame")
    trace = tmp_path / "trace.json"
    options = ["--prefix-cache", "0", "--device", "cpu", "--trace", str(trace)]
    with running(["serve", str(tiny), *options], api_key="sesame") as served:
        assert served.send("/v1/completions", ONCE, {"Authorization": ""}).status == 401
        for prompt in ("Once", "Once"):
            response = served.send("/v1/completions", ONCE | {"prompt": prompt})
        assert json.loads(response.data)["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}
    assert capsys.readouterr() == (f"Serving {tiny} at {served.url}/v1\n", "")
    assert '"pass 1"' in trace.read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "Cannot listen on port"),
        (["--api-key", ""], "is empty"),
        (["--prefix-cache", "much"], "is not a size"),
    ],
)
def test_a_bad_option_fails_before_the_model_is_opened(options, message, server, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert main(["serve", server.url, "--port", port, *options]) == 1
    assert message in capsys.readouterr().err
    assert server.requests == []


def test_a_missing_extra_is_named(tiny, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve", str(tiny), "--port", "0"]) == 1
    assert "Run: pip install 'layerfeed[serve]'" in capsys.readouterr().err


def test_sigterm_ends_it_cleanly_even_in_a_stalled_pass(server):
    options = ["--port", "0", "--device", "cpu", "--host-memory", "min", "--api-key", "sesame"]
    command = [sys.executable, "-m", "layerfeed", "serve", server.url, *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            served = Endpoint(process.stdout.readline().split()[-1].removesuffix("/v1"), "sesame")
            assert served.send("/v1/completions", ONCE).status == 200
            server.fail(1000, silence)
            connection = served.begin("/v1/completions", ONCE)
            served.wait_for("active_rows", 1)
            process.send_signal(signal.SIGTERM)
            assert finish(connection).status == 503
            output, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    assert output == ""
    assert "Traceback" not in errors
