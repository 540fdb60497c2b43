"""Training data, a tokenizer for it, and a way to see its targets."""

import contextlib
import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from layerfeed.training.data.dataset import read_dataset
from layerfeed.training.data.files import find_files

CONTROLS = ["<|start|>", "<|end|>", "<|return|>", "<|channel|>", "<|message|>", "<|user|>"]
CHATML = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}({{ call.function.name }})"
    "{{ call.function.arguments | tojson }}{% endfor %}{{ '<|end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"
)


def make_tokenizer(chat_template=CHATML, adds="$A", controls=CONTROLS):
    """It has a token for each byte, and one for " y". `adds` is what it puts around a text."""
    symbols = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġy"]
    core = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, [("Ġ", "y")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    around = processors.TemplateProcessing(adds, special_tokens=[("<s>", 1), ("</s>", 2)])
    core.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=True), around])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens(controls, special_tokens=True)
    tokenizer.chat_template = chat_template
    return tokenizer


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def write_rows(path, rows):
    """A row that is a string is written as it is."""
    lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def read(data, model, max_length=None, longest_that_fits=9999, **options):
    with contextlib.closing(find_files(data, **options)) as files:
        return read_dataset(
            files, model, max_length=max_length, longest_that_fits=longest_that_fits
        )


def shown(example, tokenizer):
    """The text of a row, with « and » around each run of targets."""
    text = ""
    was_target = False
    for token, is_target in zip(example.ids.tolist(), example.is_target.tolist(), strict=True):
        if is_target != was_target:
            text += "«" if is_target else "»"
        text += tokenizer.decode([token])
        was_target = is_target
    return text + "»" * was_target
