"""Recognising the files that turn up where a checkpoint's own should be."""

from layerfeed.common.errors import CheckpointError
from layerfeed.common.text import decode

BYTES_TO_RECOGNISE = 256


def check_file_type(name: str, start: bytes | bytearray) -> None:
    """Raise if a file's first bytes show it to be something else altogether."""
    text = decode(start[:BYTES_TO_RECOGNISE], errors="replace").lstrip().lower()
    if not start:
        found = "is empty. Download it again"
    elif text.startswith("version https://git-lfs"):
        found = "is a Git LFS pointer, not the file itself. Run `git lfs pull`"
    elif text.startswith(("<!doctype", "<html", "<head", "<body", "<?xml")):
        found = "is an HTML or XML page, probably a login or error page. Download it again"
    elif start.startswith(b"GGUF"):
        found = "is a GGUF file. Run it with llama.cpp, or use the model's safetensors checkpoint"
    else:
        return
    raise CheckpointError(f"{name} {found}.")
