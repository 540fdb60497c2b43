"""Intel AutoRound's own format. Its exports as `gptq` and `awq` are read as those."""

import contextlib
import re
from typing import Any

from layerfeed.weights.quantized import gptq, microscaled, words
from layerfeed.weights.quantized.builder import QuantizedBuilder
from layerfeed.weights.quantized.words import Layout, Settings

_LAYOUTS: dict[str, Layout] = {
    "auto": "gptq",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
    # Before 0.5 the `backend` named the packing, and then a kernel.
    "auto_round:exllamav2": "gptq_v2",
    "auto_round:gptq:exllamav2": "gptq",
}
_FLOATS = "auto_round:llm_compressor"
_FORMATS = {
    ("nv_fp", 4): microscaled.NVFP4,
    ("mx_fp", 4): microscaled.MXFP4,
    ("mx_fp", 8): microscaled.MXFP8,
}
_FAMILY = re.compile(r"(nv_fp|mx_fp)[48]?(_rceil|_with_static_gs)?")


class _ExtraConfig:
    """The settings of single modules. A key is a module's name, or else a pattern to search for."""

    def __init__(self, entries: dict[str, dict[str, Any]], stems: list[str]) -> None:
        self._entries = {key: fields for key, fields in entries.items() if _is_quantized(fields)}
        self._patterns = []
        names = set(stems)
        for key, fields in self._entries.items():
            if key not in names:
                with contextlib.suppress(re.error):  # AutoRound passes over these too.
                    self._patterns.append((re.compile(key), fields))

    def all(self) -> list[dict[str, Any]]:
        return list(self._entries.values())

    def of(self, stem: str) -> dict[str, Any] | None:
        if stem in self._entries:
            return self._entries[stem]
        return next((fields for pattern, fields in self._patterns if pattern.search(stem)), None)


def read(builder: QuantizedBuilder) -> None:
    scheme = builder.scheme
    gptq.refuse_changed_layers(builder)
    packing = scheme.get("packing_format") or scheme.get("backend") or "auto"
    if packing != _FLOATS and packing not in _LAYOUTS:
        raise builder.refuse(f"the packing format {packing}")
    stems = builder.stems(".weight_scale" if packing == _FLOATS else ".qweight")
    extra = _ExtraConfig(scheme.get("extra_config") or {}, stems)
    if packing == _FLOATS:
        for stem in stems:
            layout = _format_of(builder, scheme | (extra.of(stem) or {}))
            microscaled.read_module(builder, stem, layout)
    else:
        _read_integers(builder, stems, extra, _LAYOUTS[packing])
    builder.drop_activation_scales()


def _read_integers(
    builder: QuantizedBuilder, stems: list[str], extra: _ExtraConfig, layout: Layout
) -> None:
    scheme = builder.scheme
    for fields in (scheme, *extra.all()):
        if (fields.get("act_bits") or 16) <= 8:  # Such a module stores its zero points otherwise.
            raise builder.refuse("integer weights and quantized activations")
        if not str(fields.get("data_type") or "int").startswith("int"):
            raise builder.refuse(f"the data type {fields['data_type']}")
    usual = Settings(layout, scheme["bits"], scheme["group_size"], None)
    declared = {gptq.overridden(usual, fields) for fields in extra.all()}
    for stem in stems:
        own = extra.of(stem)
        if own:
            words.read_module(builder, stem, gptq.overridden(usual, own))
        else:
            words.read_module(builder, stem, gptq.fitting_settings(builder, stem, usual, declared))


def _format_of(builder: QuantizedBuilder, fields: dict[str, Any]) -> str:
    family = _FAMILY.fullmatch(fields["data_type"])
    layout = _FORMATS.get((family[1], fields["bits"])) if family else None
    if layout is None:
        raise builder.refuse(f"the data type {fields['data_type']} in {fields['bits']} bits")
    return layout


def _is_quantized(fields: dict[str, Any]) -> bool:
    return bool(fields) and bool(fields.get("bits", 0) < 16)
