"""What autograd gives through streamed weights, against a model that transformers has loaded."""

import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional

from layerfeed import LayerfeedError, embed, generate_batch, score
from layerfeed.models.running.feed import runtime_of
from tests.support.checkpoints import IDS, reference, write_llama
from tests.support.gradients import (
    add_lora,
    assert_same_gradients,
    checkpoint,
    gradients_of,
    loss_of,
)
from tests.support.quantized import write_compressed
from tests.support.threads import at_once

BUDGETS = {"min": {}, "sliced": {"least_cap": 4096}, "resident": {"host_memory": "1GB"}}
UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(params=BUDGETS)
def pair(request, stream, tiny):
    return stream(tiny, **BUDGETS[request.param]), reference(tiny).requires_grad_(False)


def assert_agree(pair, compute):
    found, expected = map(compute, pair)
    assert expected.abs().max() > 0
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def vectors(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).requires_grad_()


def test_a_soft_prompt_with_a_penalty(pair):
    def gradient(model):
        prompt = vectors(2, 3, 64)
        embeds = torch.cat([prompt, model.get_input_embeddings()(IDS)], dim=1)
        labels = functional.pad(IDS, (3, 0), value=-100)
        (model(inputs_embeds=embeds, labels=labels).loss + 1e-4 * prompt.square().sum()).backward()
        return prompt.grad

    assert_agree(pair, gradient)


@pytest.mark.parametrize("vectorize", [False, True])
def test_a_jacobian(pair, vectorize):
    def jacobian(model):
        def last(embeds):
            return model(inputs_embeds=embeds).logits[0, -1, :3]

        model.set_attn_implementation("eager")  # The other has no rule for a batch of gradients.
        return torch.autograd.functional.jacobian(last, vectors(1, 2, 64), vectorize=vectorize)

    assert_agree(pair, jacobian)


def test_torch_func_is_refused(stream, tiny):
    model = stream(tiny)
    for function in (
        lambda x: model(inputs_embeds=x).logits.sum(),
        lambda x: model.model.layers[0].mlp(x).sum(),
    ):
        with pytest.raises(LayerfeedError, match=r"Use torch\.autograd\.grad"):
            torch.func.grad(function)(torch.ones(1, 2, 64))
    mlp, x = model.model.layers[0].mlp, torch.ones(2, 64)
    for transform in (lambda: torch.vmap(mlp)(x), lambda: torch.func.jvp(mlp, (x,), (x,))):
        with pytest.raises(LayerfeedError, match=r"Use torch\.autograd\.grad"):
            transform()


def test_a_block_alone(pair):
    def gradient(model):
        x = vectors(1, 5, 64)
        rotary = model.model.rotary_emb(x, torch.arange(5)[None])
        output = model.model.layers[2](x, position_embeddings=rotary)
        return torch.autograd.grad(model.lm_head(output).square().sum(), x)[0]

    assert_agree(pair, gradient)


def test_a_tensor_that_a_hook_brings_in(pair):
    def gradient(model):
        steering = vectors(160)
        with model.get_submodule(UP).register_forward_hook(lambda _, __, out: out.add_(steering)):
            loss_of(model).backward()
        return steering.grad

    assert_agree(pair, gradient)


def test_two_calls_feed_one_loss_and_a_graph_is_used_twice(pair):
    def gradient(model):
        embeds = vectors(2, 4, 64)
        first, second = (model(inputs_embeds=each[None]).logits for each in embeds)
        model.generate(IDS[:1], max_new_tokens=2)  # This overwrites all that was lent.
        (first * second).mean().backward(retain_graph=True)
        first.std().backward()
        return embeds.grad

    assert_agree(pair, gradient)


OPERATIONS = {
    "x @ w.T": lambda w, x: x[..., :64] @ w.T,
    "x @ w": lambda w, x: x @ w,
    "w @ x": lambda w, x: w @ x[..., :64].mT,
    "w.T @ vector": lambda w, x: w.T @ x[0, 0],
    "vector @ w": lambda w, x: x[0, 0] @ w,
    "a bias": lambda w, x: functional.linear(x[..., :64], w, x[0, 0]),
    "a bias alone": lambda w, x: functional.linear(torch.ones(2, 64), w, bias=x[0, 0]),
    "addmm": lambda w, x: torch.addmm(x[0, 0, :64], x[1], w),
    "scaled addmm": lambda w, x: torch.addmm(x[0, :, :64], x[1], w, alpha=2),
    "einsum": lambda w, x: torch.einsum("bti,io->bto", x, w),
    "convolution": lambda w, x: functional.conv1d(x[..., :64].mT, w[..., None]),
    "some rows": lambda w, x: x[..., :9] @ w[3:12],
    "in place": lambda w, x: x[..., :64].clone().mul_(w[0]),
    "a sum with the weight": lambda w, x: (w + x[0, 0, :64]).sin(),
    "keywords": lambda w, x: functional.linear(input=x[..., :64], weight=w),
}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("small", [0, 1 << 16])
def test_operations(pair, name, small, monkeypatch):
    monkeypatch.setattr("layerfeed.weights.gradients._SURELY_SMALL", small)

    def gradient(model):
        x = vectors(2, 3, 160)
        result = OPERATIONS[name](model.get_submodule(UP).weight, x)
        model(input_ids=IDS)
        result.square().sum().backward()
        return x.grad

    assert_agree(pair, gradient)


def test_the_graph_holds_no_large_weight_and_no_input_of_a_product(stream, ram_path):
    model = stream(write_llama(ram_path, intermediate_size=2048), host_memory="2MB")
    weight, saved = model.get_submodule(UP).weight, []
    x = vectors(3, 64) * 2
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        results = [x @ weight.T, functional.conv1d(x.T[None] + 1, weight[..., None])]
    assert max(each.numel() for each in saved if type(each) is torch.Tensor) == x.numel()
    alive = weakref.ref(x)
    del x
    assert alive() is None
    assert all(each.requires_grad for each in results)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout(pair, reentrant):
    model, loaded = (add_lora(each, dropout=0.3) for each in pair)
    expected = gradients_of(loaded.train())
    assert_same_gradients(gradients_of(checkpoint(model, reentrant)), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast(stream, tiny, dtype):
    def under_autocast(model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(add_lora(model))
        weights = {name: each for name, each in model.named_parameters() if each.requires_grad}
        return dict(zip(weights, torch.autograd.grad(loss, weights.values()), strict=True))

    expected = under_autocast(reference(tiny, dtype=dtype))
    assert_same_gradients(under_autocast(stream(tiny, dtype=dtype)), expected, share=0.1)


def test_threads_differentiate_at_once(stream, tiny):
    def gradient(model, length):
        embeds = vectors(1, length, 64)
        return torch.autograd.grad(model(inputs_embeds=embeds).logits.std(), embeds)[0]

    model, loaded = stream(tiny), reference(tiny)
    calls = [lambda length=length: gradient(model, length) for length in (2, 3, 4)]
    for length, future in enumerate(at_once(model, calls), 2):
        torch.testing.assert_close(future.result(), gradient(loaded, length))


def test_a_backward_pass_that_fails_leaves_the_model_usable(stream, tiny):
    def fail(*_):
        raise KeyError("from a hook")

    model = checkpoint(add_lora(stream(tiny)))
    with model.get_submodule(UP).register_full_backward_hook(fail), pytest.raises(KeyError):
        loss_of(model).backward()
    model.zero_grad()
    assert_same_gradients(gradients_of(model), gradients_of(add_lora(reference(tiny))))


@pytest.mark.parametrize("name", [f"{UP}.weight", "model.norm.weight", "model.embed_tokens.weight"])
def test_a_base_weight_has_no_gradient(pair, name):
    model, loaded = pair
    weight = model.get_parameter(name)
    with pytest.raises(LayerfeedError, match=f"{name} is streamed, so it is frozen"):
        torch.autograd.grad(model(inputs_embeds=vectors(1, 2, 64)).logits.sum(), weight)
    weight.requires_grad_()
    loss = loss_of(model)  # Inference goes on, as it always has.
    torch.testing.assert_close(loss, loss_of(loaded))
    for result in (loss, weight.float().square().sum(), (weight[:2] * 2).sum()):
        with pytest.raises(LayerfeedError, match=f"{name} is streamed, so it is frozen"):
            result.backward()


def test_what_is_made_of_a_weight_that_requires_a_gradient(stream, tiny):
    weight = stream(tiny, dtype="bfloat16").model.norm.weight.requires_grad_()
    assert weight.sum().dtype == torch.bfloat16
    rows = torch.zeros(2, 64)
    rows[0] = weight
    with pytest.raises(LayerfeedError, match="frozen"):
        (rows * vectors(2, 64)).sum().backward()


def test_the_cure_for_a_frozen_weight_works(pair):
    def gradient(model):
        layer = model.get_submodule(UP)
        layer.weight = torch.nn.Parameter(layer.weight.detach().clone())
        loss_of(model).backward()
        return layer.weight.grad

    assert_agree(pair, gradient)


def test_a_change_in_place_cannot_lose_a_gradient(stream, tiny):
    model = stream(tiny)
    loss = model(inputs_embeds=vectors(1, 2, 64)).logits.sum()
    with torch.no_grad():
        model.get_submodule(UP).weight.mul_(2)
    with pytest.raises(LayerfeedError, match="changed in place after the forward pass"):
        loss.backward()


@pytest.mark.parametrize(
    "change",
    [
        lambda w, v: w.add_(v),
        lambda w, v: w[:3].add_(v),
        lambda w, v: w.__setitem__(0, w[0].__iadd__(v)),
    ],
)
def test_a_gradient_cannot_pass_through_a_change_of_a_weight(stream, tiny, change):
    model = stream(tiny, host_memory="1GB")
    change(model.get_submodule(UP).weight, vectors(64))
    with pytest.raises(LayerfeedError, match="frozen"):
        loss_of(model).backward()


def test_the_layout_of_a_weight_that_requires_a_gradient_may_be_used(stream, tiny):
    weight, x = stream(tiny).model.norm.weight.requires_grad_(), torch.ones(1)
    made = x.type_as(weight), x.expand_as(weight), torch.zeros_like(weight), weight.new_ones(2)
    assert not any(each.requires_grad for each in (x, *made))


def test_a_second_derivative_is_refused(pair):
    x = vectors(3, 64)
    first, expected = (
        torch.autograd.grad(each.model.layers[0].mlp(x).sum(), x, create_graph=True)[0]
        for each in pair
    )
    torch.testing.assert_close(first, expected)
    with pytest.raises(LayerfeedError, match="second derivative"):
        torch.autograd.grad(first.square().sum(), x)


def test_forward_mode_is_right_or_refused(stream, tiny, ram_path):
    def tangent(model):
        with forward_ad.dual_level():
            x = forward_ad.make_dual(
                torch.ones(2, model.config.hidden_size), torch.eye(2, model.config.hidden_size)
            )
            return forward_ad.unpack_dual(model.model.layers[0].mlp(x)).tangent

    assert_agree((stream(tiny), reference(tiny)), tangent)
    with pytest.raises(LayerfeedError, match="Forward-mode"):
        tangent(stream(write_compressed(ram_path, "W4A16")))


def test_a_call_that_needs_no_gradient_builds_no_graph_and_takes_the_short_way(
    stream, tiny, monkeypatch
):
    model = stream(tiny, host_memory="1GB")
    model(input_ids=IDS)
    monkeypatch.setattr(runtime_of(model).provider, "borrow", None)  # The general way needs it.
    assert not model(inputs_embeds=torch.ones(1, 2, 64)).logits.requires_grad


def test_our_own_functions_build_no_graph_for_an_adapter_in_training(stream, tiny):
    model, tracked = add_lora(stream(tiny)), []
    model.model.norm.register_forward_hook(lambda _, __, out: tracked.append(out.requires_grad))
    generate_batch(model, ["a", "b"], max_new_tokens=2)
    score(model, ["some text"])
    assert not embed(model, ["some text"]).requires_grad
    assert len(tracked) > 3
    assert not any(tracked)
