"""From what a user asks for to a format."""

from typing import Any

from transformers import BitsAndBytesConfig

from layerfeed.common.errors import OptionError
from layerfeed.quantizing.formats import bnb, compressed
from layerfeed.quantizing.formats.interface import Format

_FORMATS = {
    "int4": compressed.Int4,
    "int8": compressed.Int8,
    "fp8": compressed.Fp8,
    "nf4": bnb.Nf4,
}


def format_named(name: object, group_size: object = None) -> Format:
    if not (isinstance(name, str) and name.lower() in _FORMATS):
        raise OptionError(f"format={name!r} is not known. Give one of {', '.join(_FORMATS)}.")
    chosen: Format = _FORMATS[name.lower()]()
    if group_size is None:
        return chosen
    if not isinstance(chosen, compressed.Int4):
        raise OptionError(f"group_size is for the format int4, and not for {name}. Remove it.")
    if type(group_size) is not int or group_size not in compressed.GROUP_SIZES:
        sizes = ", ".join(map(str, compressed.GROUP_SIZES))
        raise OptionError(f"group_size={group_size!r} cannot be used. Give one of {sizes}.")
    return compressed.Int4(group_size)


def format_of_bitsandbytes(fields: dict[str, Any]) -> Format:
    """The format that a `BitsAndBytesConfig` with these fields stands for."""
    is_8bit = bool(fields.get("load_in_8bit"))
    fields = fields | {"load_in_4bit": bool(fields.get("load_in_4bit")) or not is_8bit}
    try:
        config = BitsAndBytesConfig(**fields)
    except (AttributeError, TypeError, ValueError) as error:
        raise OptionError(f"transformers refuses the bitsandbytes settings: {error}.") from error
    if is_8bit:
        if config.llm_int8_has_fp16_weight:
            raise OptionError("llm_int8_has_fp16_weight is for training all weights. Remove it.")
        return bnb.EightBit(config)
    if config.bnb_4bit_quant_type not in ("nf4", "fp4"):
        raise OptionError('bnb_4bit_quant_type must be "nf4" or "fp4".')
    return bnb.FourBit(config)
