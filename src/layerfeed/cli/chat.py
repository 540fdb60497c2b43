"""`layerfeed chat`."""

from argparse import ArgumentParser
from typing import Any

from layerfeed.cli import arguments
from layerfeed.cli.trace import saving_trace
from layerfeed.common.errors import OptionError

SUMMARY = "hold a conversation in the terminal"
EXAMPLE = "layerfeed chat HuggingFaceTB/SmolLM2-135M-Instruct"
_MAX_NEW_TOKENS = 4096  # Reasoning takes thousands, and Ctrl-C stops any reply.


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_source(parser)
    add = parser.add_argument_group("generation").add_argument
    arguments.add_reply(add, _MAX_NEW_TOKENS)
    arguments.add_sample(add)
    arguments.add_running_model(parser)


def run(
    source: str,
    *,
    max_new_tokens: int = _MAX_NEW_TOKENS,
    system: str | None = None,
    seed: int | None = None,
    trace: str | None = None,
    **options: Any,
) -> None:
    from layerfeed.api.auto_model import AutoModel
    from layerfeed.batch.tokens.prompts import check_model
    from layerfeed.cli.chatting.session import Session
    from layerfeed.serving.service import Service

    sampling = arguments.take_sampling(options) | {"seed": seed}
    model = AutoModel.from_pretrained(source, **options)
    with model.feed as feed, saving_trace(feed, trace):
        check_model(model)
        if not model.tokenizer.chat_template:
            raise OptionError(
                "The model has no chat template, so it cannot hold a conversation. Open its "
                "instruct version, or continue a text with layerfeed generate."
            )
        with Service(model) as service:
            Session(service, sampling, system=system, max_new_tokens=max_new_tokens).run()
