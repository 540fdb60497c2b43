"""One vector for each of many texts: `layerfeed.embed`."""

from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from layerfeed.batch.memory.estimate import MemoryEstimate
from layerfeed.batch.rows import MicroBatch, Row
from layerfeed.batch.runner import run_in_order
from layerfeed.batch.sentences.recipe import is_causal, read_recipe
from layerfeed.batch.sentences.texts import TextEncoder, Tokens
from layerfeed.batch.tokens.prompts import encode_list
from layerfeed.common.errors import NonFiniteError, OptionError
from layerfeed.models import compat, traits
from layerfeed.models.running.feed import runtime_of
from layerfeed.models.running.streamed_model import StreamedModel

# These make their decoder's input from the text, and sentence-transformers pools its states.
_POOLS_THE_DECODER = ("bart", "mbart", "plbart", "mvp", "led", "bigbird_pegasus", "fsmt")


def embed(model: StreamedModel, texts: Iterable[Any]) -> Tensor:
    """One vector for each text, with shared passes over the weights.

    `texts` are strings or lists of token ids. The result has a row for each, in float32 on the CPU.
    They are cut, pooled and normalised as sentence-transformers would do for this checkpoint.
    """
    return embed_within(model, texts, memory=None)


def embed_within(
    model: StreamedModel, texts: Iterable[Any], memory: MemoryEstimate | None
) -> Tensor:
    """Do as `embed` does, within the given memory. With None, the memory is measured."""
    embedding = Embedding(model)
    rows = encode_list(texts, "texts", lambda text: embedding.row(None, text))
    for number, row in enumerate(rows):
        row.key = number
    if not rows:
        return torch.empty(0, embedding.recipe.width, dtype=torch.float32, device="cpu")
    return torch.stack(run_in_order(model, embedding, rows, memory))


class Embedding:
    """The work of embedding a micro-batch, in one pass or in one for each chunk.

    Its rows must come from `row`. Making it raises if the model cannot embed. A tokenizer keeps
    the truncation of its latest call, so beside other threads it must have its `own_tokenizer`.
    """

    def __init__(self, model: StreamedModel, *, own_tokenizer: bool = False) -> None:
        _check_model(model)
        self.recipe = read_recipe(model)
        self._model = model
        self._backbone = _backbone_of(model)
        self._only_looks_back = traits.takes_chunks(model) and is_causal(model)
        pools_prompt = self.recipe.pooling.includes_prompt
        self._encoder = TextEncoder(
            model, self.recipe.text, pools_prompt=pools_prompt, has_own_tokenizer=own_tokenizer
        )

    def row(self, key: object, text: object) -> Row:
        """The row for a string or a list of token ids. It raises `OptionError` for a bad one."""
        tokens = self._encoder.encode(text)
        return Row(key, tokens.ids, options=tokens)

    def __call__(self, batch: MicroBatch, finish: Callable[[Row, Tensor], None]) -> None:
        vectors = self.recipe.finish(self._pooled(batch))
        for row, vector in zip(batch.rows, vectors, strict=True):
            if not vector.isfinite().all():
                raise NonFiniteError.of(self._model.dtype)
            finish(row, vector)

    def _pooled(self, batch: MicroBatch) -> Tensor:
        """A vector for each row, on the CPU."""
        texts: list[Tokens] = [row.options for row in batch.rows]
        inputs = self._padded(texts)
        if batch.shape.chunk and self._only_looks_back:
            states = self._states_in_chunks(inputs["input_ids"], batch.shape.chunk)
        else:
            states = self._states(inputs, cache=None)
        pooled = [
            self.recipe.pooling(padded[: len(text.ids)], text.skipped)
            for text, padded in zip(texts, states, strict=True)
        ]
        return torch.stack(pooled).cpu()

    def _padded(self, texts: list[Tokens]) -> dict[str, Tensor]:
        """The model's inputs, padded on the right, where no token's position changes."""
        length = max(len(text.ids) for text in texts)

        def pad(rows: list[list[int]], filler: int) -> Tensor:
            padded = [row + [filler] * (length - len(row)) for row in rows]
            return torch.tensor(padded, device=self._model.device)

        pad_id = traits.setting(self._model.config, "pad_token_id")
        table = cast(Tensor, self._model.get_input_embeddings().weight)
        is_in_table = type(pad_id) is int and 0 <= pad_id < len(table)
        inputs = {"input_ids": pad([text.ids for text in texts], pad_id if is_in_table else 0)}
        if not self._only_looks_back:
            inputs["attention_mask"] = pad([[1] * len(text.ids) for text in texts], 0)
        has_types = any(text.type_ids for text in texts)
        if has_types and traits.takes(self._backbone, "token_type_ids"):
            inputs["token_type_ids"] = pad([text.type_ids or [] for text in texts], 0)
        return inputs

    def _states_in_chunks(self, ids: Tensor, chunk: int) -> Tensor:
        cache = DynamicCache(config=self._model.config)
        parts = [self._states({"input_ids": part}, cache).cpu() for part in ids.split(chunk, dim=1)]
        return torch.cat(parts, dim=1)

    def _states(self, inputs: dict[str, Any], cache: DynamicCache | None) -> Tensor:
        """The last hidden states, from one pass that stops before the language head."""
        model = self._model
        if traits.takes(self._backbone, "use_cache"):
            inputs = inputs | {"use_cache": cache is not None}
        if cache is not None:
            inputs = inputs | {compat.cache_argument(): cache}
        # The next pass repeats one of the whole model, so that from then on no head is read ahead.
        entry = self._backbone if model.config.is_encoder_decoder else model
        runtime = runtime_of(model)
        with runtime.turn(), runtime.one_pass(entry, inputs):
            states: Tensor = self._backbone(**inputs)[0]
        return states


def _check_model(model: PreTrainedModel) -> None:
    if not hasattr(model, "feed"):
        raise OptionError("The model must come from layerfeed.AutoModel.from_pretrained.")
    has_towers = hasattr(model, "get_text_features")  # Such as CLIP, which has no states to pool.
    if model.main_input_name != "input_ids" or has_towers:
        raise OptionError(
            f"{type(model).__name__} does not make hidden states from text alone, so it cannot "
            "embed. Call it from Python, through layerfeed.AutoModel."
        )


def _backbone_of(model: PreTrainedModel) -> PreTrainedModel:
    """The part of the model whose first output is the states that are pooled."""
    backbone: Any = model.base_model
    if model.config.is_encoder_decoder and model.config.model_type not in _POOLS_THE_DECODER:
        backbone = model.get_encoder()
    elif backbone is model and model.get_output_embeddings() is not None:
        # Its base model goes by another name than the class says, as Llama 4's does.
        inner = [child for child in model.children() if isinstance(child, PreTrainedModel)]
        backbone = inner[0] if len(inner) == 1 else model.get_decoder()
        if backbone is model:
            raise OptionError(
                f"{type(model).__name__} cannot be run without its language head, so it cannot "
                "embed. Call it with output_hidden_states=True, and pool those."
            )
    return backbone  # type: ignore[no-any-return]
