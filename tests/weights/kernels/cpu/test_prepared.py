"""Products of one token with resident matrices, which are prepared once and then repeated."""

import gc
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional

from layerfeed import LayerfeedError
from layerfeed.models.running.feed import runtime_of
from layerfeed.weights.kernels.cpu.target import AVX2, AVX512, target_here
from layerfeed.weights.kernels.multiplier import Multiplier
from layerfeed.weights.kernels.prepared import Prepared
from tests.support.checkpoints import reference, write_llama
from tests.support.quantized import write_bnb, write_gptq
from tests.weights.kernels.products import kernels_used

SHAPE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 4, "attention_bias": True}
PRODUCTS = 14
LAYER = "model.layers.0.mlp.down_proj"
TOKENS = [torch.tensor([[token]]) for token in (5, 9, 17)]


@pytest.fixture(scope="module", params=["bf16", "nf4", "gptq"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "gptq":
        return write_gptq(folder, SHAPE)
    if request.param == "nf4":
        return write_bnb(folder, SHAPE, load_in_4bit=True, bnb_4bit_quant_type="nf4")
    if target_here() not in (AVX512, AVX2):
        pytest.skip("Only x86 has a fused kernel for 16 bits")
    return write_llama(folder, dtype=torch.bfloat16, **SHAPE)


@pytest.fixture
def repeats(monkeypatch):
    """The result of each product that was repeated."""
    results, multiply = [], Prepared.multiply

    def note(self, x, bias):
        result = multiply(self, x, bias)
        if result is not None:
            results.append(result)
        return result

    monkeypatch.setattr(Prepared, "multiply", note)
    return results


@pytest.fixture
def model(stream, folder):
    model = stream(folder, host_memory="auto")
    for _ in range(2):  # The first pass reads the weights.
        model(TOKENS[0])
    return model


@pytest.fixture
def layer(model):
    """A layer inside a pass, with an input like those that it is prepared for."""
    runtime = runtime_of(model)
    x = torch.randn(1, 1, SHAPE["intermediate_size"], dtype=model.dtype)
    with runtime.turn(), runtime.one_pass(model, {}):
        yield model.get_submodule(LAYER), x


def test_repeating_changes_no_bit(model, stream, folder, repeats, monkeypatch):
    kernels_used(model).clear()
    found = [model(token).logits for token in TOKENS]
    assert len(repeats) == kernels_used(model)["fused"] >= PRODUCTS * len(TOKENS)

    repeats.clear()
    monkeypatch.setattr(Multiplier, "prepare", lambda *_, **__: None)
    unprepared = stream(folder, host_memory="auto")
    for token, logits in zip(TOKENS, found, strict=True):
        assert torch.equal(logits, unprepared(token).logits)
    assert not repeats


def test_decoding_gives_transformers_logits(stream, tmp_path, repeats):
    folder = write_gptq(tmp_path, SHAPE)
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    ids = torch.tensor([[5, 9, 17]])
    found = stream(folder, host_memory="auto").generate(ids, **options)
    expected = reference(folder / "plain").generate(ids, **options)
    torch.testing.assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-4)
    assert len(repeats) == 3 * PRODUCTS


def test_matrices_that_pass_through_the_ring_are_not_prepared(stream, folder, model, repeats):
    streamed = stream(folder, host_memory="min")
    found = [streamed(token).logits for token in TOKENS]
    assert not repeats
    for token, logits in zip(TOKENS, found, strict=True):
        torch.testing.assert_close(logits, model(token).logits, rtol=0, atol=logits.max() / 50)


def test_the_unit_in_hand_is_given_back_first(model, layer, repeats, monkeypatch):
    """Otherwise reading would stand still behind a streamed unit, while resident ones compute."""
    layer, x = layer
    reached = []
    monkeypatch.setattr(runtime_of(model).pipeline.lender, "move_on_to", reached.append)
    layer(x)
    assert len(repeats) == 1
    assert reached == [layer.weight.state.pieces[0].unit]


def test_a_caller_without_the_turn_stays_out_of_the_tile(model, repeats):
    layer = model.get_submodule(LAYER)
    x = torch.randn(1, 1, layer.in_features, dtype=model.dtype)
    outside = layer(x)
    assert not repeats
    runtime = runtime_of(model)
    with runtime.turn(), runtime.one_pass(model, {}):
        assert torch.equal(layer(x), outside)
    assert len(repeats) == 1


def test_each_call_has_its_own_bias(layer, repeats):
    layer, x = layer
    plain = layer(x)
    repeats.clear()
    for count, bias in enumerate(torch.randn(3, layer.out_features, dtype=x.dtype)):
        found, expected = functional.linear(x, layer.weight, bias), plain + bias
        torch.testing.assert_close(found, expected, rtol=0, atol=expected.abs().max() / 50)
        assert len(repeats) == count
    with pytest.raises(RuntimeError, match="dtype"):
        functional.linear(x, layer.weight, bias.double())


def test_a_result_outlasts_the_next(layer, repeats):
    layer, x = layer
    first = layer(x)
    kept = first.clone()
    assert torch.equal(layer(2 * x), 2 * kept)
    assert torch.equal(first, kept)
    assert len(repeats) == 2


def test_a_change_in_place_is_seen(model, repeats):
    outputs = []
    layer = model.get_submodule(LAYER)
    layer.register_forward_hook(lambda _, __, output: outputs.append(output))
    model(TOKENS[0])
    assert any(each is outputs[0] for each in repeats)
    layer.weight.mul_(-2)
    for _ in range(3):
        model(TOKENS[0])
        tolerance = outputs[0].abs().max() / 25
        torch.testing.assert_close(outputs[-1], -2 * outputs[0], rtol=0, atol=tolerance)


def test_other_operands_are_not_taken_for_the_prepared_ones(layer, repeats):
    layer, x = layer
    expected = layer(x)
    with_gaps = torch.stack([x, -x], dim=-1)[..., 0]
    cases = [
        (lambda: layer(with_gaps), expected),
        (lambda: layer(x[0]), expected[0]),
        (lambda: layer(torch.cat([x, -x])), torch.cat([expected, -expected])),
        (lambda: functional.linear(x, layer.weight[:7]), expected[..., :7]),
    ]
    for product, right in cases:
        layer(x), layer(x)
        assert repeats
        repeats.clear()
        torch.testing.assert_close(product(), right, rtol=0, atol=right.abs().max() / 25)
        assert not repeats
    layer(x)
    with pytest.raises(RuntimeError, match="dtype"):
        layer(x.double())
    with torch.autocast("cpu", torch.float16):
        assert layer(x).dtype == torch.float16
    with forward_ad.dual_level(), pytest.raises(LayerfeedError, match="Forward-mode"):
        layer(forward_ad.make_dual(x, x))
    with torch.enable_grad():
        assert layer(x.clone().requires_grad_()).requires_grad


def test_a_new_number_of_threads_is_followed(layer, repeats):
    layer, x = layer
    expected, usual = layer(x), torch.get_num_threads()
    repeats.clear()
    torch.set_num_threads(usual + 1)
    try:
        for count in range(2):
            assert torch.equal(layer(x), expected)
            assert len(repeats) == count
    finally:
        torch.set_num_threads(usual)


def test_closing_lets_go_of_the_tile(model):
    runtime = runtime_of(model)
    tile = weakref.ref(runtime.pipeline.buffers.tile)
    assert runtime.provider.prepared
    model.feed.close()
    gc.collect()
    assert tile() is None
