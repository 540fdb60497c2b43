"""A completion as one of the `choices` of OpenAI's responses."""

import json
from typing import Any

from layerfeed.batch.options.sampling import Sampling
from layerfeed.batch.tokens.replies import Completion
from layerfeed.batch.tokens.spelling import Spelling
from layerfeed.batch.tools.reader import ToolCall

_LEAST_LOGPROB = -9999.0  # OpenAI's value for a token that cannot be. JSON has no infinity.
_ALL = slice(None)


def chat_choice(completion: Completion, spelling: Spelling | None) -> dict[str, Any]:
    """The fields of a chat's choice. With a `spelling`, it has the log-probabilities."""
    message = {"role": "assistant", "content": completion.text, **_reasoning(completion)}
    if completion.tool_calls:
        message["content"] = completion.text or None
        message["tool_calls"] = [with_json_arguments(call) for call in completion.tool_calls]
    return {
        "message": message,
        "logprobs": chat_logprobs(completion, spelling) if spelling else None,
        "finish_reason": completion.finish_reason,
    }


def text_choice(
    completion: Completion, spelling: Spelling | None, options: Sampling
) -> dict[str, Any]:
    """The fields of a completion's choice. With a `spelling`, it has the log-probabilities."""
    return {
        "text": completion.text,
        **_reasoning(completion),
        "logprobs": text_logprobs(completion, spelling, options) if spelling else None,
        "finish_reason": completion.finish_reason,
    }


def with_json_arguments(call: ToolCall) -> ToolCall:
    """A call as OpenAI writes it, with its arguments as text."""
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _reasoning(completion: Completion) -> dict[str, Any]:
    return {"reasoning_content": completion.reasoning} if completion.reasoning else {}


def _scores(completion: Completion, part: slice) -> list[tuple[int, float, dict[int, float]]]:
    """Each token with its log-probability and its alternatives."""
    logprobs = completion.logprobs or []
    alternatives = completion.top_logprobs or []
    return list(zip(completion.token_ids[part], logprobs[part], alternatives[part], strict=True))


def chat_logprobs(completion: Completion, spelling: Spelling, part: slice = _ALL) -> dict[str, Any]:
    """The `logprobs` of a chat's choice, for this part of its tokens."""

    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        data = spelling.bytes_of(token_id)
        token = data.decode(errors="backslashreplace")
        return {"token": token, "logprob": _finite(logprob), "bytes": list(data)}

    content = [
        entry(token_id, logprob) | {"top_logprobs": [entry(*each) for each in top.items()]}
        for token_id, logprob, top in _scores(completion, part)
    ]
    return {"content": content, "refusal": None}


def text_logprobs(
    completion: Completion, spelling: Spelling, options: Sampling, part: slice = _ALL
) -> dict[str, Any]:
    """The `logprobs` of a completion's choice, for this part of its tokens."""
    scores = _scores(completion, part)
    if options.echo and scores and not part.start:
        # OpenAI writes null for the first token, which its own types refuse.
        scores[0] = (completion.token_ids[0], 0.0, {})
    tokens = []
    alternatives = []
    for token_id, logprob, top in scores:
        tokens.append(_token_text(spelling.bytes_of(token_id)))
        by_text: dict[str, float] = {}
        for other_id, other_logprob in (top | {token_id: logprob}).items():
            # Of tokens that are spelled alike, the likeliest stays.
            by_text.setdefault(_token_text(spelling.bytes_of(other_id)), _finite(other_logprob))
        alternatives.append(by_text)
    logprobs = [_finite(logprob) for _, logprob, _ in scores]
    return {
        "tokens": tokens,
        "token_logprobs": logprobs,
        "top_logprobs": alternatives,
        "text_offset": text_offsets(completion, spelling, options)[part],
    }


def text_offsets(completion: Completion, spelling: Spelling, options: Sampling) -> list[int]:
    """Where each token starts in the completion's text."""
    skips = options.skip_special_tokens
    return spelling.offsets(completion.token_ids, completion.text, skips_special=skips)


def _token_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB  # NaN fails the test too.
