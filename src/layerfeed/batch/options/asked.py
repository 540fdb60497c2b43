"""From what a caller asks for to rows. `generate_batch`, batch files and Ray all come here."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from layerfeed.batch.decoding.constraint import Grammar
from layerfeed.batch.grammars import answers
from layerfeed.batch.grammars.lark import ReplyRules
from layerfeed.batch.options import sampling
from layerfeed.batch.options.sampling import Sampling
from layerfeed.batch.rows import Row
from layerfeed.batch.tokens.markers import TOKENS_OF_A_MARKER, Stage, has_reasoning_field
from layerfeed.batch.tokens.prompts import Prompt, PromptEncoder
from layerfeed.batch.tokens.replies import default_end_ids
from layerfeed.batch.tools import offer
from layerfeed.batch.tools.formats import JSON_LIST
from layerfeed.batch.tools.offer import Offer
from layerfeed.batch.tools.reader import CallReader, has_template_for_calls
from layerfeed.common.errors import OptionError

NAMES = (
    *sampling.NAMES,
    *answers.NAMES,
    *offer.NAMES,
    *("n", "chat_template_kwargs", "reasoning_effort"),
)
_MOST_REPLIES = 1024


class Asked:
    """A caller's options, checked against one model. Names outside `NAMES` are passed over.

    `end_ids` replace the model's own end tokens.
    """

    def __init__(
        self,
        encoder: PromptEncoder,
        options: Mapping[str, Any],
        *,
        takes_defaults: bool = True,
        end_ids: set[int] | None = None,
    ) -> None:
        self._encoder = encoder
        self._end_ids = end_ids
        self._answer = answers.parse_answer(options)
        self._offer = Offer.parse(options)
        self._has_grammar = bool(self._answer or (self._offer and self._offer.needs_call))
        self._grammars: dict[tuple[bool, Stage], Grammar] = {}
        self.n = reply_count(options)
        self.variables = _template_variables(encoder, options, self._offer)
        """What the chat template is given beside the messages."""

        defaults = encoder.model.generation_config if takes_defaults else None
        self.sampling = Sampling.parse(options, defaults)
        self._check_against_model()
        if self._offer:
            self.sampling = replace(self.sampling, calls=self._call_reader(self._offer))
        # With reasoning in it, the text would not be the answer or the words beside a call.
        if (self._answer or self._offer) and options.get("separate_reasoning") is None:
            self.sampling = replace(self.sampling, separate_reasoning=True)

    def token_limit(self, fields: Mapping[str, Any], name: str) -> int:
        """The field of this name, checked as a number of new tokens. An echo needs none."""
        return sampling.token_count(fields, name, may_be_zero=self.sampling.echo)

    def rows(self, key: Any, prompt: Prompt, max_new_tokens: int, index: int = 0) -> list[Row]:
        """A row for each reply to a prompt. Prompts with another `index` have other seeds."""
        grammar = self._grammar_for(prompt) if self._has_grammar else None
        first_seed = self.sampling.seed + index * self.n
        return [
            Row(
                key,
                prompt.ids,
                max_new_tokens,
                replace(self.sampling, seed=seed, grammar=grammar),
                prompt.is_chat,
            )
            for seed in range(first_seed, first_seed + self.n)
        ]

    def _check_against_model(self) -> None:
        chosen = self.sampling
        if chosen.logit_bias and max(chosen.logit_bias) >= self._encoder.width:
            raise OptionError(
                f"logit_bias has a token id outside 0 to {self._encoder.width - 1}. "
                "Use this model's tokenizer."
            )
        if chosen.logprobs and chosen.logprobs > self._encoder.width:
            raise OptionError(
                f"logprobs asks for more than the model's {self._encoder.width} tokens. Lower it."
            )
        scores_prompt = chosen.echo and chosen.logprobs is not None
        if scores_prompt and self._encoder.model.config.is_encoder_decoder:
            raise OptionError(
                "An encoder-decoder model has no log-probabilities for its prompt. "
                "Remove echo or logprobs."
            )

    def _call_reader(self, tools: Offer) -> CallReader:
        own_format = self._encoder.template.call_format
        if tools.needs_call:
            return CallReader(tools, own_format.enforceable() if own_format else JSON_LIST)
        if self._answer:  # Only a marker lets the model show that it means to call a tool.
            if own_format and own_format.enforceable() != JSON_LIST:
                return CallReader(tools, own_format.enforceable())
            raise OptionError(
                f"This model cannot choose between a tool and the {self._answer.name}. "
                'Set tool_choice to "required" or "none".'
            )

        if tools.is_strict:
            self._encoder.warn_once(
                'A tool is "strict", but its schema is enforced only if tool_choice demands a '
                'call. Set tool_choice to "required", or check the arguments yourself.'
            )
        if has_template_for_calls(self._encoder.model.tokenizer):
            return CallReader(tools, None)
        if own_format:
            return CallReader(tools, own_format)
        raise OptionError(
            "layerfeed does not know how this model writes a tool call. Set tool_choice to "
            '"required", or give the tokenizer a response_template.'
        )

    def _grammar_for(self, prompt: Prompt) -> Grammar:
        """The grammar of the reply, which depends on where the prompt leaves off."""
        stage = Stage.CLOSED
        markers = self._encoder.markers
        if markers:
            tokenizer = self._encoder.model.tokenizer
            end = tokenizer.decode(
                prompt.ids[-TOKENS_OF_A_MARKER:], clean_up_tokenization_spaces=False
            )
            stage = markers.stage_after(str(end))
        if stage is Stage.NOT_BEGUN and not prompt.is_chat:
            stage = Stage.CLOSED  # A plain text goes straight on.
        if (prompt.is_chat, stage) not in self._grammars:
            self._grammars[prompt.is_chat, stage] = self._compile(stage, is_chat=prompt.is_chat)
        return self._grammars[prompt.is_chat, stage]

    def _compile(self, stage: Stage, *, is_chat: bool) -> Grammar:
        from layerfeed.batch.grammars.compiler import compiler_for

        model = self._encoder.model
        markers = self._encoder.markers
        end_ids = self._ends_of_a_grammar()
        compiler = compiler_for(model.tokenizer, end_ids[0])
        rules = ReplyRules(compiler.special_ids)
        names = []
        calls = self.sampling.calls
        if calls and calls.format and calls.format.layout:
            rules.allow_calls(calls.offer, calls.format.layout)
            names.append("schema of a tool")
        if self._answer and not (calls and calls.offer.needs_call):
            is_marked = is_chat or stage is Stage.OPEN
            header = markers.answer_header if markers and is_marked else ""
            stands_alone = is_chat or model.config.is_encoder_decoder
            after_space = stands_alone and compiler.drops_first_space and stage is Stage.CLOSED
            rules.allow_answer(self._answer, header, after_space=after_space)
            names.append(self._answer.name)
        if markers:
            rules.allow_reasoning(markers, stage)
        elif is_chat and has_reasoning_field(model.tokenizer):
            self._encoder.warn_once(
                "The tokenizer's response_template has only patterns for the markers of reasoning, "
                'so a grammar leaves no room for it. Give that field an "open" and a "close".'
            )
        return compiler.compile(rules.write(), " or the ".join(names), end_ids, self._encoder.width)

    def _ends_of_a_grammar(self) -> Sequence[int]:
        end_ids = default_end_ids(self._encoder.model) if self._end_ids is None else self._end_ids
        usable = sorted(number for number in end_ids if 0 <= number < self._encoder.width)
        if not usable:
            raise OptionError(
                "The model has no token that ends a reply, so a grammar could not end. "
                "Set eos_token_id in its generation config."
            )
        return usable


def reply_count(options: Mapping[str, Any]) -> int:
    """The option `n`, checked."""
    if options.get("n") is None:
        return 1
    count = sampling.token_count(options, "n")
    if count > _MOST_REPLIES:
        raise OptionError(f"n is over {_MOST_REPLIES}. Lower it, and repeat the prompt instead.")
    return count


def _template_variables(
    encoder: PromptEncoder, options: Mapping[str, Any], tools: Offer | None
) -> dict[str, Any]:
    given = options.get("chat_template_kwargs")
    effort = options.get("reasoning_effort")
    variables: dict[str, Any] = {}
    if given is not None:
        if not (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
            raise OptionError('chat_template_kwargs must be a dict, as {"enable_thinking": false}.')
        for name in given:
            encoder.template.check_variable(name)
            if not encoder.template.has_variable(name):
                encoder.warn_once(
                    f"The model's chat template has no {name[:50]!r}, so that has no effect. "
                    "Remove it from chat_template_kwargs."
                )
        variables.update(given)
    if effort is not None:
        if not (isinstance(effort, str) and effort.isalpha() and len(effort) < 20):
            raise OptionError(
                '"reasoning_effort" must be a word, such as "low", "medium" or "high".'
            )
        if not encoder.template.has_variable("reasoning_effort"):
            raise OptionError("The model's chat template has no reasoning_effort. Remove it.")
        variables["reasoning_effort"] = effort
    if tools:
        variables["tools"] = tools.tools
    return variables
