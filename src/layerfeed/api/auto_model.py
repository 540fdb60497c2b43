"""`layerfeed.AutoModel`, which opens a model, and its forms for one kind of model."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import torch

from layerfeed.api.options import OPTION_NAMES, parse_options
from layerfeed.models.open import open_model
from layerfeed.models.running.streamed_model import StreamedModel
from layerfeed.planning.jobs.device_share import leave_room_for_caches
from layerfeed.quantizing.compression import with_compression


class AutoModel:
    """Opens a transformers model whose weights are streamed."""

    _auto_class: ClassVar[str | None] = None

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str] | None = None,
        *,
        device: str | int | torch.device = "auto",
        dtype: str | torch.dtype | None = "auto",
        host_memory: int | str = "auto",
        device_memory: int | str = "auto",
        disk_cache: int | str = 0,
        cache_dir: str | os.PathLike[str] | None = None,
        exact: bool = False,
        revision: str | None = None,
        subfolder: str | None = None,
        token: str | bool | None = None,
        storage_options: Mapping[str, Any] | None = None,
        trust_remote_code: bool | None = False,
        adapter: str | os.PathLike[str] | None = None,
        draft: str | os.PathLike[str] | None = None,
        progress: bool | None = None,
        compression: str | None = None,
        **options: Any,
    ) -> StreamedModel:
        """Return the transformers model that `source` holds, with `tokenizer` and `feed` added.

        Only the headers are read now. The weights are read as the model runs.

        Args:
            source: A folder, `org/name`, `hf://org/name@revision`, `s3://…` or any fsspec URL.
            device: Where to compute. "auto" is CUDA, else another accelerator, else the CPU.
            dtype: The dtype to compute in. "auto" is the checkpoint's own.
            host_memory: All the RAM that weights may take: bytes, "4GB", "512 MiB", "auto", or
                "min" for the least that works.
            device_memory: The same for the accelerator. It is ignored on the CPU.
            disk_cache: The disk that remote weights may take: a size, or "auto" for what is free
                less a margin.
            cache_dir: Where they are kept. The default is the user's cache folder. If it is a Hub
                cache, as in transformers, a model in it is read from there.
            exact: Use only transformers' own kernels and shapes, for bit-identical logits.
                A mixture matches one that is loaded with `experts_implementation="eager"`.
            revision: A branch, tag or commit on the Hub.
            subfolder: The folder inside the source that holds config.json.
            token: A Hub token.
            storage_options: Passed to the store, as in fsspec.
            trust_remote_code: Consent to run the repository's own Python code.
            adapter: The source of a PEFT adapter. It stays in memory, outside the budgets.
            draft: The source of a small model that lets `generate` make several tokens in a pass,
                or "lookup" to guess from the prompt. It too stays in memory, outside the budgets.
            progress: Show a bar on stderr. The default is on in a terminal or a notebook.
            compression: "4bit" or "8bit", to open a quantized copy, which is lossy. The first
                call streams the model into that copy, in `cache_dir`, and later ones reuse it.
            **options: What transformers takes, such as `attn_implementation` and config
                overrides, and AirLLM's arguments. An unknown name is an error.

        Raises:
            LayerfeedError: With the cause and the cure.
        """
        named = {name: value for name, value in locals().items() if name in OPTION_NAMES}
        if source is None:  # transformers' name for it.
            source = options.pop("pretrained_model_name_or_path", None)
        location, settings = parse_options(source, options | named, cls._auto_class)
        return open_model(*with_compression(location, settings))


class AutoModelForCausalLM(AutoModel):
    """Opens a language model that continues text, as transformers' namesake does."""

    _auto_class = "AutoModelForCausalLM"


class AutoModelForImageTextToText(AutoModel):
    """Opens a model that answers images and text with text, as transformers' namesake does."""

    _auto_class = "AutoModelForImageTextToText"


class AutoModelForMaskedLM(AutoModel):
    """Opens an encoder that fills in masked tokens, as transformers' namesake does."""

    _auto_class = "AutoModelForMaskedLM"


class AutoModelForMultimodalLM(AutoModel):
    """Opens a model that takes text, images and audio, as transformers' namesake does."""

    _auto_class = "AutoModelForMultimodalLM"


class AutoModelForQuestionAnswering(AutoModel):
    """Opens a model that finds an answer's span in a text, as transformers' namesake does."""

    _auto_class = "AutoModelForQuestionAnswering"


class AutoModelForSeq2SeqLM(AutoModel):
    """Opens an encoder-decoder for text, as transformers' namesake does."""

    _auto_class = "AutoModelForSeq2SeqLM"


class AutoModelForSequenceClassification(AutoModel):
    """Opens a classifier, reranker or reward model, as transformers' namesake does."""

    _auto_class = "AutoModelForSequenceClassification"


class AutoModelForSpeechSeq2Seq(AutoModel):
    """Opens an encoder-decoder that takes speech, as transformers' namesake does."""

    _auto_class = "AutoModelForSpeechSeq2Seq"


class AutoModelForTokenClassification(AutoModel):
    """Opens a model that labels each token, as transformers' namesake does."""

    _auto_class = "AutoModelForTokenClassification"


def open_for_batch(
    source: str | os.PathLike[str], options: Mapping[str, Any], rows: int
) -> StreamedModel:
    """Open a model as `AutoModel.from_pretrained` does, to run up to this many rows at once.

    On a GPU, an automatic `device_memory` leaves more room for their caches where that is faster.
    """
    location, settings = with_compression(*parse_options(source, options))
    return open_model(location, settings, revise_limits=partial(leave_room_for_caches, rows=rows))
