"""From config.json to a config object and a model class."""

import copy
import difflib
from dataclasses import dataclass
from typing import Any

import transformers
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel

from layerfeed.checkpoint.side_files import SideFiles
from layerfeed.common.errors import CheckpointError, LayerfeedError, OptionError, UnsupportedError
from layerfeed.models import compat
from layerfeed.weights.quantized.schemes import take_scheme

# Where the named class is unknown: the endings of its name, and the table to look in instead.
_KINDS = (
    (("ForCausalLM", "LMHeadModel"), "MODEL_FOR_CAUSAL_LM_MAPPING"),
    (("ForMaskedLM",), "MODEL_FOR_MASKED_LM_MAPPING"),
    (("ForSequenceClassification",), "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING"),
    (("ForTokenClassification",), "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING"),
)
_GENERATORS = (
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING",
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "MODEL_FOR_CAUSAL_LM_MAPPING",
    "MODEL_MAPPING",
)
_CODE_PREFERENCE = (
    *("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForSeq2SeqLM"),
    "AutoModel",
)


@dataclass(frozen=True)
class Architecture:
    model_class: type[PreTrainedModel]
    config: PreTrainedConfig
    generation_config: GenerationConfig | None
    quantization: dict[str, Any] | None


def find_architecture(
    stored: dict[str, Any],
    side_files: SideFiles,
    overrides: dict[str, Any],
    *,
    trust_remote_code: bool,
    option_names: list[str],
) -> Architecture:
    """Apply the overrides to the `stored` config, and find its class.

    `option_names` are offered as corrections for an override that nothing takes.
    """
    overrides = dict(overrides)
    given_config = overrides.pop("config", None)
    given_generation = overrides.pop("generation_config", None)
    if not isinstance(given_config, PreTrainedConfig | None):
        raise OptionError("config= takes a config object, as AutoConfig.from_pretrained returns.")
    auto_map = _check_fields(stored)
    if trust_remote_code:
        side_files.fetch_code(auto_map)
    elif given_config is None:
        _check_known(stored)
    stored = copy.deepcopy(stored)
    quantization = take_scheme(stored)

    side_files.write_json("config.json", stored)
    if given_config is None:
        config, unused = _load_config(side_files, overrides, trust_remote_code)
    else:
        config = copy.deepcopy(given_config)
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)
        unused = {name: value for name, value in overrides.items() if not hasattr(config, name)}
        config.update({name: overrides[name] for name in overrides.keys() - unused.keys()})

    side_files.fetch(["generation_config.json"])
    generation = given_generation or _load_generation_config(side_files, stored)
    for name in unused:
        if not hasattr(GenerationConfig(), name):
            close = difflib.get_close_matches(name, [*option_names, *config.to_dict()], 1)
            hint = f"Did you mean {close[0]!r}?" if close else "Remove it."
            raise OptionError(
                f"{name!r} is not an argument of from_pretrained or a field of "
                f"{type(config).__name__}. {hint}"
            )
    if unused:
        generation = copy.deepcopy(generation)
        generation.update(**unused)

    model_class = _class_from_code(config, auto_map, side_files) if trust_remote_code else None
    model_class = model_class or _class_from_transformers(config)
    if model_class.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    return Architecture(model_class, config, generation, quantization)


def _check_fields(stored: dict[str, Any]) -> dict[str, Any]:
    """Check the fields that are used before transformers checks them, and return `auto_map`."""
    names, auto_map = stored.get("architectures") or [], stored.get("auto_map") or {}
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise CheckpointError('"architectures" in config.json must be a list of names. Correct it.')
    if not (isinstance(auto_map, dict) and {*map(type, auto_map.values())} <= {str, list}):
        raise CheckpointError('"auto_map" in config.json must map names to classes. Correct it.')
    return auto_map


def _check_known(stored: dict[str, Any]) -> None:
    """Raise unless transformers has the model's code."""
    model_type, auto_map = stored.get("model_type"), str(stored.get("auto_map") or "")
    known = isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING
    names = stored.get("architectures") or []
    own = [name for name in names if f".{name}'" in auto_map and not hasattr(transformers, name)]
    if known and not own:
        return
    if auto_map:
        raise UnsupportedError(
            f"The model {(own or [model_type])[0]!r} needs code from its repository. Read it, "
            "and if you trust it pass trust_remote_code=True (--trust-remote-code)."
        )
    if model_type is None:
        raise CheckpointError(
            'config.json has no "model_type". Give a checkpoint that transformers saved.'
        )
    raise UnsupportedError(
        f"transformers {transformers.__version__} does not know the model_type {model_type!r}. "
        "Upgrade it: pip install -U transformers."
    )


def _load_config(
    side_files: SideFiles, overrides: dict[str, Any], trust_remote_code: bool
) -> tuple[PreTrainedConfig, dict[str, Any]]:
    try:
        config, unused = AutoConfig.from_pretrained(
            side_files.folder,
            return_unused_kwargs=True,
            trust_remote_code=trust_remote_code,
            **overrides,
        )
    except Exception as error:
        raise CheckpointError(
            f"transformers refuses config.json: {error} Correct the file, or override the field."
        ) from error
    return config, {name: unused[name] for name in unused.keys() & overrides.keys()}


def _load_generation_config(side_files: SideFiles, stored: dict[str, Any]) -> GenerationConfig:
    try:
        if (side_files.folder / "generation_config.json").exists():
            return GenerationConfig.from_pretrained(side_files.folder)
        return GenerationConfig.from_model_config(copy.deepcopy(stored))
    except Exception as error:
        raise CheckpointError(
            f"transformers refuses the generation settings: {error} "
            "Correct generation_config.json, or pass generation_config=."
        ) from error


def _class_from_code(
    config: PreTrainedConfig, auto_map: dict[str, Any], side_files: SideFiles
) -> type[PreTrainedModel] | None:
    """The repository's own class, if it has one. The one that the config names comes first."""
    models = {kind: name for kind, name in auto_map.items() if kind.startswith("AutoModel")}
    named = [n for n in models.values() if n.rpartition(".")[2] in (config.architectures or ())]
    preferred = [models[kind] for kind in _CODE_PREFERENCE if kind in models]
    references = [*named, *preferred, *models.values()]
    if not references:
        return None
    try:
        return compat.class_from_code(references[0], side_files.folder)
    except LayerfeedError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"The repository's code ({references[0]}) failed to load: {error} "
            "Install what it needs, or use the transformers version that it was written for."
        ) from error


def _class_from_transformers(config: PreTrainedConfig) -> Any:
    """The class that the config names, or else the nearest kind that transformers has for it."""
    names = config.architectures or []
    fitting = (type(config), config.sub_configs.get("text_config"))
    for name in names:
        named = getattr(transformers, name, None)
        is_model = isinstance(named, type) and issubclass(named, PreTrainedModel)
        if is_model and getattr(named, "config_class", None) in filter(None, fitting):
            return named
    tables = [table for endings, table in _KINDS if any(name.endswith(endings) for name in names)]
    decodes = getattr(config, "is_decoder", False) or config.is_encoder_decoder
    if not decodes and type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        tables.append("MODEL_MAPPING")  # An encoder, although it could be given a causal head.
    for table in (*tables, *_GENERATORS):
        found = getattr(transformers, table).get(type(config), None)
        if found:
            return found[0] if isinstance(found, tuple | list) else found
    raise UnsupportedError(
        f"transformers {transformers.__version__} has no class for {names or config.model_type}. "
        "Upgrade it, or pass trust_remote_code=True if the repository has code that you trust."
    )
