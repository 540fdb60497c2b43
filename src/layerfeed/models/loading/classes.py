"""Which model class a config stands for: one of transformers', or the repository's own."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel

from layerfeed.common.errors import CheckpointError, LayerfeedError, OptionError, UnsupportedError
from layerfeed.models import compat
from layerfeed.models.loading import kimi

ModelClass = type[PreTrainedModel]

_TABLE_OF = {
    "AutoModel": "MODEL_MAPPING",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForMaskedLM": "MODEL_FOR_MASKED_LM_MAPPING",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING",
    "AutoModelForQuestionAnswering": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "AutoModelForSequenceClassification": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "AutoModelForSpeechSeq2Seq": "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING",
    "AutoModelForTokenClassification": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
}
# Where the named class is unknown: the endings of its name, and the auto class to ask instead.
_KINDS = (
    (("ForCausalLM", "LMHeadModel"), "AutoModelForCausalLM"),
    (("ForMaskedLM",), "AutoModelForMaskedLM"),
    (("ForSequenceClassification",), "AutoModelForSequenceClassification"),
    (("ForTokenClassification",), "AutoModelForTokenClassification"),
    (("ForQuestionAnswering",), "AutoModelForQuestionAnswering"),
)
_GENERATORS = (
    *("AutoModelForSeq2SeqLM", "AutoModelForSpeechSeq2Seq", "AutoModelForImageTextToText"),
    *("AutoModelForCausalLM", "AutoModel"),
)
_CODE_PREFERENCE = (
    *("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForSeq2SeqLM"),
    "AutoModel",
)


@dataclass(frozen=True)
class Classes:
    """The classes that can be built from a config.

    `own_code` is the part of `auto_map` that may be run, and `folder` holds its files.
    """

    config: PreTrainedConfig
    own_code: dict[str, Any]
    folder: Path

    def default(self) -> ModelClass:
        """The class that the config names, or else the nearest kind that there is for it."""
        found = self._own_default() or self._native_default()
        if found is None:
            names = self.config.architectures or self.config.model_type
            raise UnsupportedError(
                f"transformers {transformers.__version__} has no class for {names}. Upgrade it, or "
                "pass trust_remote_code=True if the repository has code that you trust."
            )
        return found

    def require(self, auto_class: str) -> ModelClass:
        """The class that a user asks for by the name of an auto class."""
        found = self.of_kind(auto_class)
        if found:
            return found
        reference = (getattr(self.config, "auto_map", None) or {}).get(auto_class)
        if reference:
            found = self.named(str(reference).rpartition(".")[2])
            if found is None:
                raise needs_code(auto_class)
            return found
        raise OptionError(
            f"{auto_class} has no class for the model type {self.config.model_type!r}. "
            "Use AutoModel, which takes the class that the checkpoint names."
        )

    def of_kind(self, auto_class: str) -> ModelClass | None:
        """The class that transformers' auto class of this name would choose, if any."""
        if auto_class in self.own_code:
            return self._from_code(self.own_code[auto_class])
        entry = getattr(transformers, _TABLE_OF[auto_class]).get(type(self.config), ())
        found: list[ModelClass] = list(entry) if isinstance(entry, tuple | list) else [entry]
        named = [each for each in found if each.__name__ in (self.config.architectures or ())]
        return next(iter(named + found), None)

    def named(self, name: str) -> ModelClass | None:
        """transformers' class of this name, if it takes the config."""
        found = native_class(name)
        if found is None:
            return None
        fitting = (type(self.config), self.config.sub_configs.get("text_config"))
        return found if found.config_class in filter(None, fitting) else None

    def config_for(self, model_class: ModelClass) -> PreTrainedConfig:
        """The config, or its text part for a class that is the language model alone."""
        is_text = model_class.config_class is self.config.sub_configs.get("text_config")
        return self.config.get_text_config() if is_text else self.config

    def _native_default(self) -> ModelClass | None:
        config = self.config
        names = config.architectures or []
        found = next(filter(None, map(self.named, names)), None)
        if found:
            return found
        kinds = [kind for endings, kind in _KINDS if any(name.endswith(endings) for name in names)]
        decodes = getattr(config, "is_decoder", False) or config.is_encoder_decoder
        if not decodes and type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
            kinds.append("AutoModel")  # An encoder, although it could be given a causal head.
        return next(filter(None, map(self.of_kind, (*kinds, *_GENERATORS))), None)

    def _own_default(self) -> ModelClass | None:
        models = {kind: at for kind, at in self.own_code.items() if kind.startswith("AutoModel")}
        names = self.config.architectures or ()
        named = [at for at in models.values() if at.rpartition(".")[2] in names]
        preferred = [models[kind] for kind in _CODE_PREFERENCE if kind in models]
        references = [*named, *preferred, *models.values()]
        return self._from_code(references[0]) if references else None

    def _from_code(self, reference: str) -> ModelClass:
        try:
            return _with_generate(compat.class_from_code(reference, self.folder))
        except LayerfeedError:
            raise
        except Exception as error:
            cure = "Install what it needs, or use the transformers version that it was written for."
            if self.config.model_type in transformers.CONFIG_MAPPING:
                cure += " Or drop trust_remote_code, since transformers has this model type itself."
            raise CheckpointError(
                f"The repository's code ({reference}) failed to load: {error} {cure}"
            ) from error


def native_class(name: str) -> ModelClass | None:
    """transformers' model class for the name that a config gives, if it has one."""
    found = getattr(transformers, kimi.CLASS_NAMES.get(name, name), None)
    return found if isinstance(found, type) and issubclass(found, PreTrainedModel) else None


def needs_code(name: object) -> UnsupportedError:
    return UnsupportedError(
        f"The model {name!r} needs code from its repository. Read it, "
        "and if you trust it pass trust_remote_code=True (--trust-remote-code)."
    )


def _with_generate(model_class: ModelClass) -> ModelClass:
    """Code from before transformers 4.50 expects to inherit `generate`, as auto classes let it."""
    generates = hasattr(model_class, "prepare_inputs_for_generation")
    if not generates or issubclass(model_class, GenerationMixin):
        return model_class
    members = {"__module__": model_class.__module__, "config_class": model_class.config_class}
    return type(model_class.__name__, (model_class, GenerationMixin), members)
