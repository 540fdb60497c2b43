"""The type of a streamed model, for annotations."""

from typing import TYPE_CHECKING, Any

from transformers import PreTrainedModel

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

    from layerfeed.models.running.feed import Feed


class StreamedModel(PreTrainedModel):
    """What `AutoModel.from_pretrained` returns, as far as a type checker can know it.

    The object is an instance of the checkpoint's own class, such as `LlamaForCausalLM`, with these
    attributes added. It is never an instance of this one.
    """

    if TYPE_CHECKING:
        feed: Feed
        tokenizer: PreTrainedTokenizerBase
        processor: ProcessorMixin

        def generate(self, *args: Any, **kwargs: Any) -> Any: ...

        # Each architecture has submodules and methods of its own.
        def __getattr__(self, name: str) -> Any: ...
