"""How a checkpoint embeds a text: what its files say, or what is done without them."""

from dataclasses import dataclass
from typing import cast

import torch

from layerfeed.batch.sentences.files import Fields, SentenceFiles, damaged, not_reproduced
from layerfeed.batch.sentences.layers import Layer, normalize, read_layer
from layerfeed.batch.sentences.pooling import Pooling
from layerfeed.batch.sentences.texts import TextSettings
from layerfeed.checkpoint.sentence_files import (
    MODULE_SETTINGS,
    MODULES,
    SETTINGS,
    TRANSFORMER_SETTINGS,
)
from layerfeed.models import traits
from layerfeed.models.running.feed import runtime_of
from layerfeed.models.running.streamed_model import StreamedModel
from layerfeed.storage.files import check_relative

_LIBRARY = "sentence_transformers."
# Options for loading the model that do not change what it computes.
_HARMLESS_OPTIONS = ("trust_remote_code", "attn_implementation", "dtype", "torch_dtype")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The steps around the model. The last keeps the first `width` numbers of a vector."""

    text: TextSettings
    pooling: Pooling
    layers: tuple[Layer, ...] = ()
    width: int

    @property
    def normalizes(self) -> bool:
        return bool(self.layers) and self.layers[-1].apply is normalize

    def finish(self, pooled: torch.Tensor) -> torch.Tensor:
        """Turn a batch of pooled vectors into embeddings."""
        for layer in self.layers:
            pooled = layer.apply(pooled)
        return pooled[:, : self.width]


def read_recipe(model: StreamedModel) -> Recipe:
    """Read and check all the files, so that a fault shows before any weight is read."""
    files = SentenceFiles(runtime_of(model).side_files.sentence_files())
    if MODULES not in files:
        return _default_recipe(model)

    modules = [_kind_and_folder(entry) for entry in files.entries(MODULES)]
    modules = [(kind, folder) for kind, folder in modules if kind != "Dropout"]
    kinds = [kind for kind, _ in modules]
    if kinds[:2] != ["Transformer", "Pooling"]:
        raise not_reproduced(f"the modules {kinds} in {MODULES}")
    (_, model_folder), (_, pooling_folder), *later_modules = modules
    if model_folder:
        raise not_reproduced(f"a Transformer module in the folder {model_folder!r}")

    pooling = Pooling.parse(files.fields(f"{pooling_folder}/{MODULE_SETTINGS}", required=True))
    width = len(pooling.modes) * _state_width(model)
    layers = []
    for kind, folder in later_modules:
        layers.append(read_layer(files, kind, folder, width))
        width = layers[-1].width

    settings = files.fields(SETTINGS)
    settings.require("model_type", "SentenceTransformer")
    return Recipe(
        text=_text_settings(files, _default_prompt(settings)),
        pooling=pooling,
        layers=tuple(layers),
        width=min(width, settings.count("truncate_dim") or width),
    )


def is_causal(model: StreamedModel) -> bool:
    """False for a decoder whose config makes every token attend to every other."""
    return traits.setting(model.config, "is_causal") is not False


def _default_recipe(model: StreamedModel) -> Recipe:
    names = model.config.architectures or [""]
    is_decoder = names[0].endswith("ForCausalLM") and is_causal(model)
    pooling = Pooling(("lasttoken" if is_decoder else "mean",))
    return Recipe(text=TextSettings(as_chat=None), pooling=pooling, width=_state_width(model))


def _state_width(model: StreamedModel) -> int:
    """The width of the last hidden state. OPT projects it to a width of its own."""
    config = model.config.get_text_config()
    for name in ("word_embed_proj_dim", "hidden_size"):
        if width := traits.setting(config, name):
            return int(width)
    return cast(torch.Tensor, model.get_input_embeddings().weight).shape[-1]


def _kind_and_folder(entry: Fields) -> tuple[str, str]:
    path = entry.get("type", "")
    if not path.startswith(_LIBRARY):  # It would be the repository's own code.
        raise not_reproduced(f"the module {path!r:.80} in {MODULES}")
    folder = entry.get("path", "")
    return path.rpartition(".")[2], folder and check_relative(folder, MODULES)


def _default_prompt(settings: Fields) -> str:
    name = settings.get("default_prompt_name", "")
    prompts = settings.section("prompts")
    # The library has an empty prompt under each of these two names.
    if name not in ("", "query", "document", *prompts.values):
        raise damaged(settings.name, f"it has no prompt named {name!r:.60}")
    return prompts.get(name, "")


def _text_settings(files: SentenceFiles, prompt: str) -> TextSettings:
    name = next((name for name in TRANSFORMER_SETTINGS if name in files), TRANSFORMER_SETTINGS[0])
    fields = files.fields(name)
    fields.require("transformer_task", "feature-extraction")
    fields.require("module_output_name", "token_embeddings")
    for section in ("model_args", "model_kwargs", "config_args", "config_kwargs"):
        fields.section(section).allow_only(*_HARMLESS_OPTIONS)

    modalities = fields.section("modality_config")
    as_chat = "message" in modalities.values
    modality = modalities.section("message" if as_chat else "text")
    modality.require("method", "forward")
    modality.require("method_output_name", "last_hidden_state")

    processing = fields.section("processing_kwargs")
    return TextSettings(
        prompt=prompt,
        most_tokens=_most_tokens(fields),
        lower_case=fields.get("do_lower_case", False),
        as_chat=as_chat,
        chat_format=modality.get("format", "auto"),
        chat_options=processing.section("chat_template").values,
    )


def _most_tokens(fields: Fields) -> int:
    """The length at which the files cut a text, in whichever of their places, or else 0."""
    most = fields.count("max_seq_length")
    for name in ("tokenizer_args", "processor_kwargs"):
        section = fields.section(name)
        section.allow_only("model_max_length", "padding_side", "trust_remote_code")
        most = section.count("model_max_length") or most
    processing = fields.section("processing_kwargs")
    for name in ("common", "text", "chat_template"):
        section = processing.section(name)
        if name != "chat_template":
            section.allow_only("max_length", "padding", "padding_side", "pad_to_multiple_of")
        most = section.count("max_length") or most
    return most
