"""How each family of models writes a tool call."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import regex

from layerfeed.batch.grammars.schemas import Schema
from layerfeed.batch.tools.arguments import (
    Call,
    Reader,
    read_gemma,
    read_json,
    read_objects,
    tag_reader,
)


@dataclass(frozen=True)
class Layout:
    """The text that a grammar puts around the names and the JSON arguments of its calls."""

    before_name: str
    after_name: str
    after_arguments: str = ""
    opening: str = ""
    separator: str | None = ""  # None if a reply can have only one call.
    closing: str = ""


@dataclass(frozen=True)
class CallFormat:
    """Patterns for the text before and after what `read` reads. They may have special tokens.

    A format without a `layout` has arguments that are not JSON, which no schema can be enforced
    in. A call that must be enforced is then written as JSON, after the format's `marker`.
    """

    start: str
    read: Reader
    end: str = ""
    layout: Layout | None = None
    marker: str = ""

    def take_calls(self, text: str, schemas: Mapping[str, Schema]) -> tuple[str, list[Call]]:
        """The text without its calls, and the calls. A malformed one raises `ValueError`."""
        starts = re.compile(self.start, re.DOTALL)
        ends = re.compile(rf"\s*{self.end}")
        rest = ""
        calls = []
        position = 0
        while start := starts.search(text, position):
            rest += text[position : start.start()]
            found, position = self.read(start, schemas)
            end = ends.match(text, position)
            if not end:
                raise ValueError("A call does not end")
            calls += found
            position = end.end()
        return rest + text[position:], calls

    def before_calls(self, text: str) -> str:
        """An unfinished text up to its first call, or up to an ending that may grow into one."""
        start = regex.search(self.start, text, regex.DOTALL, partial=True)
        return text[: start.start()] if start else text

    def enforceable(self) -> "CallFormat":
        """This format, or else the one with a `layout` that stands in for it."""
        if self.layout:
            return self
        return _json_list(self.marker)


def _json_list(opening: str, closing: str = "") -> CallFormat:
    """The format of a JSON list of calls after a marker."""
    layout = Layout('{"name": "', '", "arguments": ', "}", f"{opening}[", ", ", f"]{closing}")
    start = rf"{re.escape(opening)}\s*" if opening else r"\A\s*"
    return CallFormat(start, read_objects, re.escape(closing), layout)


JSON_LIST = _json_list("")
"""For a call that is demanded of a model whose own format is not known."""
_HERMES = CallFormat(  # Qwen2.5, Qwen3, Granite 4, SmolLM3
    r"<tool_call>\s*",
    read_objects,
    r"(?:</tool_call>|\Z)",
    Layout('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", separator="\n"),
)
_GRANITE_3 = replace(_json_list("<|tool_call|>"), start=r"(?:<\|tool_call\|>|<tool_call>)\s*")
_NEMOTRON_2 = _json_list("<TOOLCALL>", "</TOOLCALL>")
_MISTRAL = CallFormat(
    r"\[TOOL_CALLS\](?P<name>[\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*",
    read_json,
    layout=Layout("[TOOL_CALLS]", "[ARGS]"),
)
_HARMONY = CallFormat(
    r"(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)? ?to=functions\.(?P<name>[\w.-]+)"
    r"[^{]{0,80}?<\|message\|>\s*",
    read_json,
    r"(?:<\|call\|>|<\|end\|>)?",
    Layout("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", separator=None),
)
_KIMI_K2 = CallFormat(
    r"(?:<\|tool_calls_section_begin\|>\s*)?<\|tool_call_begin\|>\s*"
    r"functions\.(?P<name>[\w.-]+):\d+\s*<\|tool_call_argument_begin\|>\s*",
    read_json,
    r"<\|tool_call_end\|>(?:\s*<\|tool_calls_section_end\|>)?",
    Layout(
        "<|tool_call_begin|>functions.",
        ":0<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
        opening="<|tool_calls_section_begin|>",
        closing="<|tool_calls_section_end|>",
    ),
)
_QWEN_XML = CallFormat(  # Qwen3-Coder, Qwen3.5, Nemotron 3
    r"<tool_call>\s*<function=(?P<name>[\w.-]+)>",
    tag_reader(r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"),
    r"</function>\s*</tool_call>",
    marker="<tool_call>",
)
_GLM = CallFormat(
    r"<tool_call>\s*(?P<name>[\w.-]+)",
    tag_reader(r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
    r"</tool_call>",
    marker="<tool_call>",
)
_MINIMAX_M2 = CallFormat(
    r'(?:<minimax:tool_call>\s*)?<invoke name="(?P<name>[\w.-]+)">',
    tag_reader(r'<parameter name="(?P<key>[^"]+)">(?P<value>.*?)</parameter>'),
    r"</invoke>(?:\s*</minimax:tool_call>)?",
    marker="<minimax:tool_call>",
)
_DSML = "\uff5cDSML\uff5c ?"
_DEEPSEEK = CallFormat(  # From V3.2 on.
    rf'(?:<{_DSML}\w*calls>\s*)?<{_DSML}invoke name="(?P<name>[\w.-]+)">',
    tag_reader(rf'<{_DSML}parameter name="(?P<key>[^"]+)"[^>]*>(?P<value>.*?)</{_DSML}parameter>'),
    rf"</{_DSML}invoke>(?:\s*</{_DSML}\w*calls>)?",
)
_GEMMA_4 = CallFormat(
    r"<\|tool_call>call:(?P<name>[\w.-]+)", read_gemma, r"<tool_call\|>", marker="<|tool_call>"
)
_LLAMA_3 = CallFormat(
    r'(?:<\|python_tag\|>|\A)\s*(?=\{\s*"(?:name|type)")',
    read_objects,
    layout=Layout('{"name": "', '", "parameters": ', "}", separator=None),
)
_FORMATS = (
    *(_HERMES, _QWEN_XML, _GLM, _HARMONY, _GEMMA_4, _KIMI_K2, _MINIMAX_M2, _DEEPSEEK, _MISTRAL),
    _json_list("[TOOL_CALLS]"),  # Mistral's older models
    _NEMOTRON_2,
    _GRANITE_3,
    _LLAMA_3,
)
# Some templates cannot write the sample call, but have a marker that tells the format.
_BY_MARKER = {
    "<|tool_call|>": _GRANITE_3,
    "<|tool_calls_section_begin|>": _KIMI_K2,
    "<TOOLCALL>": _NEMOTRON_2,
    '<tool_call>\n{"name"': _HERMES,
}


def find_format(sample: Call, written: str, instructions: str) -> CallFormat | None:
    """The format in which a template has `written` a sample call, or that its text asks for."""
    for candidate in _FORMATS:
        try:
            _, calls = candidate.take_calls(written, {})
        except ValueError:
            continue
        if calls == [sample]:
            return candidate
    return next((each for sign, each in _BY_MARKER.items() if sign in instructions), None)
