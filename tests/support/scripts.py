"""One tiny model with the markers of many families, and replies that are put in its mouth."""

from contextlib import contextmanager

from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from layerfeed import AutoModel
from tests.support.checkpoints import write_llama, write_tokenizer

WIDTH = 400  # More than any of the tokenizers has, as in most real models.


@contextmanager
def open_marked(folder, special=(), plain=()):
    """A model whose tokenizer has these added tokens."""
    write_tokenizer(write_llama(folder, vocab_size=WIDTH, num_hidden_layers=1))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.add_tokens(list(plain))
    tokenizer.save_pretrained(folder)
    model = AutoModel.from_pretrained(folder, device="cpu")
    with model.feed:
        yield model


def like_llama_2():
    pieces = ["<s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    core = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    core.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")


def wanting(model, reply, after="]"):
    """The option that makes a model write this reply, as far as its grammar lets it."""
    ids = model.tokenizer.encode(after + reply)
    pieces = [ids[max(0, end - 16) : end] for end in range(2, len(ids) + 1)]
    return {"sequence_bias": [[piece, 100.0 * len(piece)] for piece in pieces]}
