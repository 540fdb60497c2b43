"""Published checkpoints, streamed from the Hub and compared with transformers."""

import pytest
import torch
import transformers

pytestmark = pytest.mark.hub


@pytest.fixture
def both(stream, hub_cache, tmp_path):
    def open_both(name, **options):
        model = stream(name, **options)
        assert not hub_cache.exists()
        kind = getattr(transformers, type(model).__name__)
        return model, kind.from_pretrained(name, cache_dir=tmp_path)

    # The reference is not frozen, since on some CPUs that makes torch pick another kernel.
    with torch.no_grad():
        yield open_both


def test_smollm2(both):
    model, loaded = both("HuggingFaceTB/SmolLM2-135M-Instruct", host_memory="200MB", exact=True)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = model.tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    options = {"max_new_tokens": 7, "output_logits": True, "return_dict_in_generate": True}
    output, expected = model.generate(**inputs, **options), loaded.generate(**inputs, **options)
    assert torch.equal(torch.stack(output.logits), torch.stack(expected.logits))
    assert model.tokenizer.decode(output.sequences[0]).endswith("The capital of France is Paris.")
    assert model.feed.stats().streamed_bytes > 0


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("openai-community/gpt2", "GPT2LMHeadModel"),
        ("google/flan-t5-small", "T5ForConditionalGeneration"),
    ],
)
def test_text_generators(both, name, kind):
    model, loaded = both(name, host_memory="250MB")
    assert type(model).__name__ == kind
    inputs = model.tokenizer("Translate to German: good morning", return_tensors="pt")
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    output, expected = model.generate(**inputs, **options), loaded.generate(**inputs, **options)
    torch.testing.assert_close(output.logits, expected.logits, atol=1e-3, rtol=0)
    assert torch.equal(output.sequences, expected.sequences)


def test_whisper(both):
    model, loaded = both("openai/whisper-tiny", host_memory="100MB")
    assert isinstance(model, transformers.WhisperForConditionalGeneration)
    tone = torch.sin(torch.arange(16_000) * 0.17).numpy()
    inputs = model.processor(tone, sampling_rate=16_000, return_tensors="pt")
    options = {"max_new_tokens": 3, "language": "en"}
    assert torch.equal(model.generate(**inputs, **options), loaded.generate(**inputs, **options))
    start = {"decoder_input_ids": torch.tensor([[50258, 50259]])}
    torch.testing.assert_close(
        model(**inputs, **start).logits, loaded(**inputs, **start).logits, atol=1e-3, rtol=0
    )


def test_sentence_encoder(both):
    model, loaded = both("sentence-transformers/all-MiniLM-L6-v2", host_memory="20MB", exact=True)
    assert isinstance(model, transformers.BertModel)
    inputs = model.tokenizer(
        ["one sentence", "and a longer one"], padding=True, return_tensors="pt"
    )
    torch.testing.assert_close(model(**inputs).to_tuple(), loaded(**inputs).to_tuple())
