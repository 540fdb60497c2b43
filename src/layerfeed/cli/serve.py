"""`layerfeed serve`."""

import contextlib
import os
import sys
import time
from argparse import ArgumentParser
from typing import Any

from layerfeed.cli import arguments
from layerfeed.cli.stop_signals import StopSignals
from layerfeed.cli.trace import saving_trace
from layerfeed.common.errors import LayerfeedError, OptionError
from layerfeed.common.extras import import_extra
from layerfeed.common.sizes import parse_size
from layerfeed.serving.http import address

SUMMARY = "answer OpenAI's API over HTTP"
EXAMPLE = "layerfeed serve HuggingFaceTB/SmolLM2-135M-Instruct"
_HOST = "127.0.0.1"
_PORT = 8000
_KEY_VARIABLE = "LAYERFEED_API_KEY"
_USUAL_ROWS = 64  # On a GPU, the weights leave room for the caches of so many.
_POLL_SECONDS = 0.1


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_source(parser)
    port = arguments.number(int, lambda n: 0 <= n < 65536, "from 0 to 65535")
    add = parser.add_argument_group("server").add_argument
    add("--host", help=f"the address to listen on (default: {_HOST}, for this machine alone)")
    add("--port", type=port, help=f"default: {_PORT}; 0 takes any free one")
    add(
        "--api-key",
        metavar="KEY",
        help=f"what clients must send; {_KEY_VARIABLE} keeps it out of the process list",
    )
    add("--prefix-cache", metavar="SIZE", help="memory for the keys and values of ended requests")
    arguments.add_running_model(parser)


def run(
    source: str,
    *,
    host: str = _HOST,
    port: int = _PORT,
    api_key: str | None = None,
    prefix_cache: str | None = None,
    trace: str | None = None,
    **options: Any,
) -> None:
    for module in ("starlette", "uvicorn", "prometheus_client"):
        import_extra(module, "'layerfeed[serve]'", "Serving")
    api_key = _checked_key(os.environ.get(_KEY_VARIABLE) if api_key is None else api_key)
    cache_size = None if prefix_cache is None else parse_size(prefix_cache, "--prefix-cache")

    with StopSignals() as signals, contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(address.listen(host, port))
        address.warn_if_open_to_all(listener.getsockname()[0], api_key)

        from layerfeed.api.auto_model import open_for_batch
        from layerfeed.serving.http.server import Server
        from layerfeed.serving.service import Service

        model = open_for_batch(source, options, rows=_USUAL_ROWS)
        feed = cleanup.enter_context(model.feed)
        cleanup.enter_context(saving_trace(feed, trace))
        service = cleanup.enter_context(Service(model, prefix_cache=cache_size))
        signals.defer(lambda: print("layerfeed: A pass did not stop in time.", file=sys.stderr))
        print(f"Serving {model.name_or_path} at {address.url_of(listener)}/v1", flush=True)
        server = cleanup.enter_context(Server(service, listener, api_key=api_key))
        while server.is_running and not signals.status:
            time.sleep(_POLL_SECONDS)
        if not signals.status:
            raise LayerfeedError("The server has stopped, for the reason above. Start it again.")
        cleanup.close()
        signals.exit_in_good_order()


def _checked_key(key: str | None) -> str | None:
    """An empty key is most often a variable that was not set, and must not open the server."""
    if key is None or (key and all("!" <= character <= "~" for character in key)):
        return key
    raise OptionError(
        f"The key in --api-key or {_KEY_VARIABLE} is empty, or has a character that a header "
        "cannot carry. Give one of ASCII letters, digits and signs."
    )
