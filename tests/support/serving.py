"""The real server on loopback, and what its clients see."""

import contextlib
import http.client
import json
import threading
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from urllib.parse import urlsplit

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from layerfeed.cli.main import main
from layerfeed.cli.stop_signals import StopSignals
from layerfeed.serving.http.address import listen
from layerfeed.serving.http.server import Server
from layerfeed.serving.service import Service


class Endpoint:
    """A server at `url`. `client` is the openai package's, and never sends a request twice."""

    def __init__(self, url, api_key=None):
        self.url = url
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=api_key or "none", max_retries=0)
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def connect(self):
        return http.client.HTTPConnection(urlsplit(self.url).netloc)

    def begin(self, path, body=None, headers=None):
        """Send a request, and return its connection. A dict goes as JSON, and None is a GET."""
        connection = self.connect()
        data = json.dumps(body) if isinstance(body, dict) else body
        method = "GET" if body is None else "POST"
        connection.request(method, path, data, self._headers | (headers or {}))
        return connection

    def send(self, path, body=None, headers=None):
        """The response to a request, with its whole body as `data`."""
        return finish(self.begin(path, body, headers))

    def metric(self, name, **labels):
        """The sum of the samples of `layerfeed_NAME` that have these labels."""
        families = text_string_to_metric_families(self.send("/metrics").data.decode())
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"layerfeed_{name}" and labels.items() <= sample.labels.items()
        )

    def wait_for(self, name, value, **labels):
        """Wait until a metric has this value."""
        deadline = time.monotonic() + 60
        while (found := self.metric(name, **labels)) != value:
            assert time.monotonic() < deadline, f"{name} stays at {found}, and not {value}."
            time.sleep(0.005)


def finish(connection):
    """The response on a connection, with its whole body as `data`. It closes the connection."""
    with contextlib.closing(connection):
        response = connection.getresponse()
        response.data = response.read()
    return response


class Gate:
    """While it is entered, a Llama's passes wait until they are allowed."""

    def __init__(self, model):
        self._layer = model.model.layers[0]
        self._allowed = threading.Semaphore(0)
        self._arrived = threading.Semaphore(0)

    def __enter__(self):
        self._hook = self._layer.register_forward_pre_hook(self._wait)
        return self

    def __exit__(self, *_):
        self._hook.remove()
        self._allowed.release(100)

    def wait_for_a_pass(self):
        assert self._arrived.acquire(timeout=60)

    def allow(self, passes=1):
        self._allowed.release(passes)

    def _wait(self, *_):
        self._arrived.release()
        self._allowed.acquire()


def events_in(data):
    """The JSON of each server-sent event."""
    lines = data.decode().split("\n\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def added_up(chunks):
    """The choices that a stream's chunks make together, in the form of a whole answer."""
    choices = {}
    for chunk in chunks:
        for piece in chunk["choices"]:
            choice = choices.setdefault(piece["index"], {"index": piece["index"]})
            assert not choice.get("finish_reason")
            _add(choice, {"message" if k == "delta" else k: v for k, v in piece.items()})
    for message in (choice.get("message", {}) for choice in choices.values()):
        for number, call in enumerate(message.get("tool_calls", [])):
            assert call.pop("index") == number
            message.setdefault("content", None)
    return [choices[index] for index in sorted(choices)]


def _add(whole, piece):
    for name, value in piece.items():
        if whole.get(name) is None:
            whole[name] = value
        elif isinstance(value, dict):
            _add(whole[name], value)
        elif value is not None and name != "index":
            whole[name] += value


@contextlib.contextmanager
def serving(model, *, prefix_cache=None, api_key=None, limits=None):
    """Serve a model on a free port, and give its `Endpoint`, with the `server` and `listener`."""
    with (
        listen("127.0.0.1", 0) as listener,
        Service(model, prefix_cache=prefix_cache) as service,
        Server(service, listener, api_key=api_key, limits=limits) as server,
    ):
        endpoint = Endpoint(server.url, api_key)
        endpoint.server, endpoint.listener = server, listener
        with endpoint.client:
            yield endpoint


@contextlib.contextmanager
def running(arguments, api_key=None):
    """Run `layerfeed serve` on a thread, and give its `Endpoint`. It takes a free loopback port."""
    signals, url = StopSignals(), Future()

    def note_url(*given, **options):
        server = Server(*given, **options)
        url.set_result(server.url)
        return server

    with ThreadPoolExecutor(1) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("layerfeed.cli.serve.StopSignals", lambda: signals)
            patch.setattr("layerfeed.serving.http.server.Server", note_url)
            status = pool.submit(main, [*arguments, "--host", "127.0.0.1", "--port", "0"])
            wait([url, status], return_when=FIRST_COMPLETED)
        try:
            assert url.done(), f"It ended with the status {status.result()}."
            endpoint = Endpoint(url.result(), api_key)
            with endpoint.client:
                yield endpoint
        finally:
            signals.status = 143  # As SIGTERM would, on the main thread.
    assert status.result() == 0
