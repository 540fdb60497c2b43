"""Compiling grammars with llguidance, once for all the rows that share one."""

import functools
import re
import threading
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import llguidance
import llguidance.hf
from transformers import PreTrainedTokenizerBase

from layerfeed.batch.grammars.matching import CompiledGrammar, Vocabulary
from layerfeed.batch.tokens.spelling import Spelling
from layerfeed.common.errors import OptionError

_MOST_GRAMMARS = 64
_PLACE_IN_LARK = re.compile(r"^at \d+\(\d+\): |\n\s*\d+ \| .*", re.DOTALL)
_SURROGATE = re.compile("[\ud800-\udfff]")
_compilers: WeakKeyDictionary[PreTrainedTokenizerBase, "Compiler"] = WeakKeyDictionary()
_lock = threading.Lock()


def regex_in_lark(regex: str) -> str:
    """A regular expression as a rule in Lark."""
    try:
        return f"/{llguidance.regex_to_lark(regex)}/"
    except UnicodeEncodeError:
        raise OptionError("The regex has half of a surrogate pair. Remove it.") from None


def compiler_for(tokenizer: PreTrainedTokenizerBase, end_id: int) -> "Compiler":
    """The tokenizer's one compiler, which takes a second or more to make.

    `end_id` is for a tokenizer that has no end token of its own.
    """
    if tokenizer.eos_token_id is not None:
        end_id = tokenizer.eos_token_id
    with _lock:
        compiler = _compilers.get(tokenizer)
        if compiler is None or compiler.made_for != (len(tokenizer), end_id):
            compiler = _compilers[tokenizer] = Compiler(tokenizer, end_id)
        return compiler


class Compiler:
    """Compiles grammars for one tokenizer, and keeps the latest. It does not keep the tokenizer."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, end_id: int) -> None:
        self.made_for = len(tokenizer), end_id
        tokens = _llguidance_tokenizer(tokenizer, end_id)
        self.special_ids = {
            str(token): number
            for number, token in getattr(tokenizer, "added_tokens_decoder", {}).items()
            if number < tokens.vocab_size and tokens.is_special_token(number)
        }
        """llguidance also takes other added tokens in angle brackets for special ones."""
        word = tokenizer.decode(tokens.tokenize_str(" a"), clean_up_tokenization_spaces=False)
        self.drops_first_space = word == "a"
        """Whether decoding leaves out the space that a text's first word has, as T5's does."""
        compile_one = functools.partial(_compile, tokens, len(tokenizer))
        self._compile = functools.lru_cache(_MOST_GRAMMARS)(compile_one)

    def compile(self, lark: str, name: str, end_ids: Sequence[int], width: int) -> CompiledGrammar:
        """The grammar for a model with `width` tokens. `name` is what an error calls it."""
        if _SURROGATE.search(lark):
            raise OptionError(f"The {name} has half of a surrogate pair. Remove it.")
        compiled = self._compile(lark, tuple(end_ids), width)
        if isinstance(compiled, str):
            raise OptionError(
                f"llguidance cannot enforce the {name}: {compiled}. Correct or remove that part."
            )
        return compiled


def _compile(
    tokens: llguidance.LLTokenizer, size: int, lark: str, end_ids: tuple[int, ...], width: int
) -> CompiledGrammar | str:
    """The grammar, or else the reason why there is none, which is worth keeping as well."""
    matcher = llguidance.LLMatcher(tokens, lark, log_level=0)
    if matcher.is_error():
        reason = _PLACE_IN_LARK.sub("", matcher.get_error())
        return " ".join(reason.split())[:300].rstrip(".")
    return CompiledGrammar(matcher, Vocabulary(end_ids, tokens.eos_token, min(size, width), width))


def _llguidance_tokenizer(
    tokenizer: PreTrainedTokenizerBase, end_id: int
) -> llguidance.LLTokenizer:
    try:
        return llguidance.hf.from_tokenizer(tokenizer, eos_token=end_id)  # type: ignore[arg-type]
    except ValueError:  # It reads only byte-level and Llama's kinds of fast tokenizer.
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Table(tokenizer, end_id)))


class _Table:
    """Any tokenizer as the bytes of its tokens, in the form that `TokenizerWrapper` takes."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, end_id: int) -> None:
        spelling = Spelling(tokenizer)
        self.tokens = [spelling.bytes_of(n) for n in range(max(len(tokenizer), end_id + 1))]
        self.eos_token_id = end_id
        self.bos_token_id = None
        special = {*spelling.special_ids, end_id}
        self.special_token_ids = sorted(special)
        self._ids = {data: n for n, data in enumerate(self.tokens) if n not in special}
        # llguidance needs a token for every byte. A reply that needs one of these is at a dead end.
        for data in (bytes([byte]) for byte in range(256)):
            if data not in self._ids:
                self._ids[data] = len(self.tokens)
                self.tokens.append(data)
        self._longest = max(map(len, self._ids))

    def __call__(self, text: bytes) -> list[int]:
        """Encode a piece of a reply, which the tokenizer itself would take for a new word."""
        ids = []
        while text:
            starts = (text[:size] for size in range(self._longest, 0, -1))
            longest = next(start for start in starts if start in self._ids)
            ids.append(self._ids[longest])
            text = text[len(longest) :]
        return ids
