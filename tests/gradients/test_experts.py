"""Gradients through routed experts, which are recomputed one at a time unless that is unsafe."""

import peft
import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

from layerfeed import LayerfeedError
from tests.gradients.test_autograd import assert_agree, vectors
from tests.support.checkpoints import reference, write_llama
from tests.support.gradients import assert_same_gradients, checkpoint, gradients_of, trainable
from tests.support.quantized import MOE


@pytest.fixture(scope="module")
def folder(ram):
    return write_llama(ram / "experts-for-gradients", **MOE)


@pytest.fixture
def pair(stream, folder):
    return stream(folder), reference(folder, experts_implementation="eager").requires_grad_(False)


def experts_of(model):
    return model.model.layers[0].mlp.experts


def test_a_hook_inside_the_experts(pair):
    def gradient(model):
        def scale_and_note(_, __, output):
            penalties.append(output.square().sum())
            return output * scales

        x, scales, penalties = vectors(1, 4, 128), vectors(128), []
        with experts_of(model).act_fn.register_forward_hook(scale_and_note):
            loss = model(inputs_embeds=x).logits.std()
        (loss + 1e-3 * sum(penalties)).backward()
        return torch.cat([x.grad.flatten(), scales.grad])

    assert_agree(pair, gradient)


def with_a_global_hook(model, x):
    activation = experts_of(model).act_fn
    with register_module_forward_hook(lambda each, _, out: out * 3 if each is activation else out):
        return model(inputs_embeds=x)


def with_a_backward_hook(model, x):
    with experts_of(model).act_fn.register_full_backward_hook(lambda _, of_x, __: (of_x[0] * 5,)):
        return model(inputs_embeds=x)


def with_other_weights(model, x):
    weights = {"model.layers.0.mlp.experts.down_proj": experts_of(model).down_proj.clone() * 3}
    return torch.func.functional_call(model, weights, kwargs={"inputs_embeds": x})


@pytest.mark.parametrize("call", [with_a_global_hook, with_a_backward_hook, with_other_weights])
def test_what_is_there_only_during_the_forward_pass(pair, call):
    def gradient(model):
        x = vectors(1, 4, 128)
        return torch.autograd.grad(call(model, x).logits.std(), x)[0]

    assert_agree(pair, gradient)


def test_recomputing_casts_as_the_forward_pass_did(stream, folder):
    def activation(x):
        dtypes.add(x.dtype)
        return x.tanh()

    model, dtypes = stream(folder), set()
    experts_of(model).act_fn.forward = activation
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(inputs_embeds=vectors(1, 4, 128)).logits.std()
    dtypes.clear()
    loss.backward()
    assert dtypes == {torch.bfloat16}


def test_a_trainable_parameter_inside_the_experts(pair):
    for model in pair:
        experts_of(model).act_fn = torch.nn.PReLU()
    expected = gradients_of(pair[1])
    assert_same_gradients(gradients_of(pair[0]), expected)
    assert_same_gradients(gradients_of(checkpoint(pair[0])), expected)


@pytest.mark.filterwarnings("ignore")
def test_lora_on_the_experts(pair):
    for model in pair:
        torch.manual_seed(0)
        names = ["experts.gate_up_proj", "experts.down_proj"]
        config = peft.LoraConfig(
            r=2, target_modules=[], target_parameters=names, init_lora_weights=False
        )
        assert len(trainable(peft.inject_adapter_in_model(config, model))) == 8
    assert_same_gradients(*map(gradients_of, pair))


def test_a_vectorized_jacobian(pair):
    def jacobian(model):
        block = model.model.layers[0].mlp
        return torch.autograd.functional.jacobian(
            lambda x: block(x)[0, :, :2], vectors(1, 2, 128), vectorize=True
        )

    assert_agree(pair, jacobian)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda experts: experts.down_proj.mul_(5), "changed in place"),
        (lambda experts: experts.act_fn.register_forward_hook(print), "given a hook"),
        (lambda experts: setattr(experts, "act_fn", torch.nn.Tanh()), "was replaced"),
        (lambda experts: setattr(experts.act_fn, "forward", torch.tanh), "was replaced"),
        (lambda experts: setattr(experts.down_proj, "data", experts.down_proj * 3), "was replaced"),
    ],
)
def test_a_change_before_the_backward_pass_is_refused(stream, folder, change, message):
    model = stream(folder)
    loss = model(inputs_embeds=vectors(1, 4, 128)).logits.std()
    change(experts_of(model))
    with pytest.raises(LayerfeedError, match=message):
        loss.backward()


@pytest.mark.parametrize("part", [lambda stack: stack[3], lambda stack: stack[3][:2]])
def test_a_gradient_cannot_pass_through_a_change_of_an_expert(stream, folder, part):
    model = stream(folder)
    part(experts_of(model).down_proj).add_(vectors(128))
    with pytest.raises(LayerfeedError, match="frozen"):
        model(inputs_embeds=vectors(1, 32, 128)).logits.std().backward()
