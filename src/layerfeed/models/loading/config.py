"""From config.json and the arguments to a config object and a model class."""

import copy
import difflib
import inspect
import logging
import os
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import transformers
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig

from layerfeed.checkpoint.side_files import SideFiles
from layerfeed.common.errors import CheckpointError, OptionError, UnsupportedError
from layerfeed.models import compat
from layerfeed.models.loading import kimi
from layerfeed.models.loading.adapter import Adapter
from layerfeed.models.loading.adapter_class import class_for_adapter, follow_labels
from layerfeed.models.loading.classes import Classes, ModelClass, native_class, needs_code
from layerfeed.models.settings import Settings
from layerfeed.weights.quantized.schemes import take_scheme

log = logging.getLogger("layerfeed")

# Their makers' code no longer imports, and transformers' classes are ports of it.
_PORTED_TYPES = ("deepseek_v3", "kimi_k2", "kimi_k25")


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """What to build. `class_options` go to the constructor of `model_class`."""

    model_class: ModelClass
    classes: Classes
    class_options: dict[str, Any]
    generation_config: GenerationConfig | None
    quantization: dict[str, Any] | None

    @property
    def config(self) -> PreTrainedConfig:
        return self.classes.config_for(self.model_class)

    def without_pooler(self) -> "Architecture":
        return replace(self, class_options=self.class_options | {"add_pooling_layer": False})


def read_given_config(settings: Settings) -> PreTrainedConfig | None:
    """The caller's `config=`, which may be an object, or a path or a Hub name to read one from."""
    given = settings.overrides.get("config")
    if isinstance(given, PreTrainedConfig | None):
        return given
    if not isinstance(given, str | os.PathLike):
        raise OptionError("config= takes a config object, or a path or a Hub name that has one.")
    try:
        config: PreTrainedConfig = AutoConfig.from_pretrained(
            given, trust_remote_code=settings.trust_remote_code, **settings.hub_options
        )
    except Exception as error:
        raise OptionError(f"transformers cannot read config=: {error} Pass an object.") from error
    return config


def find_architecture(
    stored: dict[str, Any],
    given: PreTrainedConfig | None,
    side_files: SideFiles,
    settings: Settings,
    adapter: Adapter | None,
) -> Architecture:
    """Apply the overrides to the `given` config, or else to the `stored` one, and find a class."""
    stored = copy.deepcopy(stored)
    _list_architectures(stored)
    auto_map = _check_fields(stored)
    find = partial(_find, given, side_files, settings, adapter)
    if not settings.trust_remote_code:
        return find(stored, own_code={})

    side_files.fetch_code(auto_map)
    if not _has_native_twin(stored, given):
        return find(stored, own_code=auto_map)
    # Kimi's tokenizer needs the consent, so giving it does not ask for the model's code.
    is_kimi = kimi.is_kimi(stored)
    reason = "was written for transformers 4"
    if not (is_kimi and kimi.has_published_code(side_files.folder)):
        try:
            return find(stored, own_code=auto_map)
        except CheckpointError as error:
            cause = error.__cause__
            is_lacking = isinstance(cause, ImportError | OSError)
            if not (_is_for_another_version(cause) or (is_kimi and is_lacking)):
                raise
            reason = f"cannot be imported ({cause})"
    auto_map.pop("AutoConfig", None)  # Or loading the tokenizer would import it.
    found = find(stored, own_code={})
    log.warning(
        "The repository's model code %s, so the model opens as transformers' own %s.",
        reason,
        found.model_class.__name__,
    )
    return found


def _find(
    given: PreTrainedConfig | None,
    side_files: SideFiles,
    settings: Settings,
    adapter: Adapter | None,
    stored: dict[str, Any],
    own_code: dict[str, Any],
) -> Architecture:
    """`own_code` is the part of `auto_map` that may be run."""
    overrides = dict(settings.overrides)
    overrides.pop("config", None)
    given_generation = overrides.pop("generation_config", None)
    _list_architectures(overrides)
    stored = copy.deepcopy(stored)
    if "AutoConfig" not in own_code:
        kimi.translate(stored)
    if given is None and not settings.trust_remote_code:
        _check_known(stored, settings.auto_class)
    quantization = take_scheme(stored)

    side_files.write_json("config.json", stored)
    if given is None:
        config, unused = _load_config(side_files, overrides, bool(own_code))
    else:
        quantization = quantization or take_scheme(given.to_dict())
        config, unused = _override(given, overrides)

    classes = Classes(config, own_code, side_files.folder)
    if adapter and not settings.names_labels:
        follow_labels(adapter, config)
    if settings.auto_class:
        model_class = classes.require(settings.auto_class)
    elif adapter and "architectures" not in overrides:
        model_class = class_for_adapter(adapter, classes)
    else:
        model_class = classes.default()
    asked = overrides.get("architectures")
    if asked and model_class.__name__ not in asked and model_class not in map(native_class, asked):
        log.warning("The model opens as %s, despite architectures=%r.", model_class.__name__, asked)

    class_names = unused.keys() & inspect.signature(model_class.__init__).parameters.keys()
    class_options = {name: unused.pop(name) for name in class_names}
    _check_generation_fields(unused, config, settings.option_names)
    generation = given_generation or _load_generation_config(side_files, stored)
    if not isinstance(generation, GenerationConfig):
        raise OptionError("generation_config= takes a transformers.GenerationConfig.")
    if unused:
        generation = copy.deepcopy(generation)
        generation.update(**unused)
    return Architecture(
        model_class=model_class,
        classes=classes,
        class_options=class_options,
        generation_config=generation,
        quantization=quantization,
    )


def _has_native_twin(stored: dict[str, Any], given: PreTrainedConfig | None) -> bool:
    """Whether the repository has model classes, and transformers has the same ones.

    A name alone does not say so, since many repositories keep it and change the code.
    """
    auto_map = stored.get("auto_map") or {}
    models = [str(at) for kind, at in auto_map.items() if kind.startswith("AutoModel")]
    if given is not None and not compat.is_native(type(given)):
        return False  # transformers' classes do not take the repository's config class.
    model_type = kimi.native_type(stored.get("model_type"))
    known = model_type in _PORTED_TYPES and model_type in transformers.CONFIG_MAPPING
    return known and bool(models) and all(native_class(at.rpartition(".")[2]) for at in models)


def _is_for_another_version(error: BaseException | None) -> bool:
    """Whether code failed on an import from transformers, and not on a package that it lacks."""
    return isinstance(error, ImportError) and str(error.name).partition(".")[0] == "transformers"


def _list_architectures(fields: dict[str, Any]) -> None:
    if isinstance(fields.get("architectures"), str):
        fields["architectures"] = [fields["architectures"]]


def _override(
    given: PreTrainedConfig, overrides: dict[str, Any]
) -> tuple[PreTrainedConfig, dict[str, Any]]:
    """A copy of the config with the overrides that it has fields for, and the other overrides."""
    config = copy.deepcopy(given)
    if kimi.native_type(config.model_type) == type(config).model_type != config.model_type:
        del config.model_type  # The file's hides the class's, by which weights are converted.
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    unused = {name: value for name, value in overrides.items() if not hasattr(config, name)}
    config.update({name: overrides[name] for name in overrides.keys() - unused.keys()})
    return config, unused


def _check_generation_fields(
    unused: dict[str, Any], config: PreTrainedConfig, option_names: list[str]
) -> None:
    """Raise for an override that nothing takes. `option_names` are offered as corrections."""
    for name in unused:
        if not hasattr(GenerationConfig(), name):
            close = difflib.get_close_matches(name, [*option_names, *config.to_dict()], 1)
            hint = f"Did you mean {close[0]!r}?" if close else "Remove it."
            raise OptionError(
                f"{name!r} is not an argument of from_pretrained or a field of "
                f"{type(config).__name__}. {hint}"
            )


def _check_fields(stored: dict[str, Any]) -> dict[str, Any]:
    """Check the fields that are used before transformers checks them, and return `auto_map`."""
    names, auto_map = stored.get("architectures") or [], stored.get("auto_map") or {}
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise CheckpointError('"architectures" in config.json must be a list of names. Correct it.')
    if not (isinstance(auto_map, dict) and {*map(type, auto_map.values())} <= {str, list}):
        raise CheckpointError('"auto_map" in config.json must map names to classes. Correct it.')
    return auto_map


def _check_known(stored: dict[str, Any], auto_class: str | None) -> None:
    """Raise unless transformers has the model's code."""
    model_type, auto_map = stored.get("model_type"), str(stored.get("auto_map") or "")
    known = isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING
    names = stored.get("architectures") or []
    own = [name for name in names if f".{name}'" in auto_map and not native_class(name)]
    if known and (auto_class or not own):
        return
    if auto_map:
        raise needs_code((own or [model_type])[0])
    if model_type is None:
        raise CheckpointError(
            'config.json has no "model_type". Give a checkpoint that transformers saved.'
        )
    cure = "Upgrade it: pip install -U transformers."
    usual = str(model_type).strip().lower()
    if usual in transformers.CONFIG_MAPPING:
        cure = f'Write it as "{usual}" in config.json.'
    raise UnsupportedError(
        f"transformers {transformers.__version__} does not know the model_type {model_type!r}. "
        + cure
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
            f"transformers refuses config.json: {error} Correct that field, or its override."
        ) from error
    return config, {name: unused[name] for name in unused.keys() & overrides.keys()}


def _load_generation_config(side_files: SideFiles, stored: dict[str, Any]) -> GenerationConfig:
    side_files.fetch(["generation_config.json"])
    try:
        if (side_files.folder / "generation_config.json").exists():
            return GenerationConfig.from_pretrained(side_files.folder)
        return GenerationConfig.from_model_config(copy.deepcopy(stored))
    except Exception as error:
        raise CheckpointError(
            f"transformers refuses the generation settings: {error} "
            "Correct generation_config.json, or pass generation_config=."
        ) from error
