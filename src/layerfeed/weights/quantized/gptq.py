"""The methods `gptq` and `awq`: which settings each module has."""

import re
from collections.abc import Collection
from typing import Any

from layerfeed.weights.quantized import words
from layerfeed.weights.quantized.builder import QuantizedBuilder
from layerfeed.weights.quantized.words import Layout, Settings

_TRANSFORMS = ("rotation", "rotation_config", "spinquant_config", "adapter")


def read_awq(builder: QuantizedBuilder) -> None:
    scheme = builder.scheme
    _check_layout(builder, ("version", "format"), ("gemm",))
    # AutoRound stores the zero points of a symmetric model too, though it denies them.
    lacks_zeros = scheme.get("zero_point") is False and scheme.get("provider") != "auto-round"
    if lacks_zeros or scheme.get("backend") == "llm-awq":
        raise builder.refuse("no zero points, or the llm-awq layout")
    _read_modules(builder, "awq")
    if scaled := builder.stems(".scales"):
        raise builder.refuse(f"a scaled activation ({scaled[0]})")


def read_gptq(builder: QuantizedBuilder) -> None:
    layout = _check_layout(builder, ("checkpoint_format", "format"), ("gptq", "gptq_v2"))
    _read_modules(builder, "gptq" if layout == "gptq" else "gptq_v2")


def refuse_changed_layers(builder: QuantizedBuilder) -> None:
    """Raise if the scheme rotates a layer's input or adds an adapter, which takes more code."""
    for key in _TRANSFORMS:
        if builder.scheme.get(key):
            raise builder.refuse(f"the setting {key!r}")


def overridden(settings: Settings, fields: dict[str, Any]) -> Settings:
    names = fields.keys() & {"bits", "group_size", "desc_act"}
    return settings._replace(**{name: fields[name] for name in names})


def fitting_settings(
    builder: QuantizedBuilder, stem: str, likely: Settings, others: Collection[Settings]
) -> Settings:
    """The `likely` settings, unless they do not fit the module and just one of the `others` does.

    Rules name modules as they were in memory, which may not be as in the checkpoint.
    """
    if not others or words.fits(builder, stem, likely):
        return likely
    fitting = {settings for settings in others if words.fits(builder, stem, settings)}
    return fitting.pop() if len(fitting) == 1 else likely


def _read_modules(builder: QuantizedBuilder, layout: Layout) -> None:
    """As in GPTQModel, the first rule of `dynamic` that matches a name from its start applies.

    A rule that begins with "-:" leaves its modules unquantized, which their tensors show.
    transformers sorts the rules when it saves a config, so a later match may be the one that fits.
    """
    scheme = builder.scheme
    bits = scheme.get("bits", scheme.get("w_bit", 4))
    group_size = scheme.get("group_size", scheme.get("q_group_size", 128))
    desc_act = bool(scheme["desc_act"]) if "desc_act" in scheme else None
    usual = Settings(layout, bits, group_size, desc_act)
    rules = [
        (_compile(builder, pattern.removeprefix("+:")), overridden(usual, fields))
        for pattern, fields in (scheme.get("dynamic") or {}).items()
        if not pattern.startswith("-:")
    ]
    declared = {settings for _, settings in rules}
    for stem in builder.stems(".qweight"):
        matching = [settings for pattern, settings in rules if pattern.match(stem)]
        likely, *others = matching or [usual, *declared]
        words.read_module(builder, stem, fitting_settings(builder, stem, likely, others))


def _compile(builder: QuantizedBuilder, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise builder.refuse(f"the pattern {pattern!r} ({error})") from error


def _check_layout(builder: QuantizedBuilder, keys: tuple[str, ...], known: tuple[str, ...]) -> str:
    scheme = builder.scheme
    layout = str(next((scheme[key] for key in keys if scheme.get(key)), known[0])).lower()
    if layout not in known or scheme.get("is_marlin_format"):
        raise builder.refuse(f"the {'marlin' if layout in known else layout} layout")
    refuse_changed_layers(builder)
    return layout
