"""Whatever code does with a weight, it sees the checkpoint's value and never the ring."""

import ctypes
from functools import partial

import pytest
import torch

from tests.support.checkpoints import IDS, reference
from tests.support.threads import at_once

USES = {
    "itself": lambda w: w,
    "transposed": lambda w: w.T,
    "rows": lambda w: w[3:50:2],
    "row by tensor": lambda w: w[torch.tensor(3)],
    "rows by tensor": lambda w: w[torch.tensor([[5, -1], [0, 5]])],
    "mask": lambda w: w[w > 0],
    "chunk": lambda w: w.chunk(2, dim=1)[1],
    "as_strided": lambda w: w[2:].as_strided((3, 3), (2, 1)),
    "reshape": lambda w: w.T.reshape(-1),
    "cast to same": lambda w: w.to(torch.zeros(1)),
    "cast": lambda w: w.double(),
    "expand_as": lambda w: w[:1].expand_as(torch.zeros(3, 64)),
    "broadcast": lambda w: torch.broadcast_tensors(torch.zeros(2, 1, 1), w)[1],
    "einsum view": lambda w: torch.einsum("ij->ji", w),
    "bytes": lambda w: w.view(torch.uint8),
    "data": lambda w: w.data,
    "left product": lambda w: w @ torch.ones(2, 64, 3),
    "vector product": lambda w: w @ torch.ones(64),
    "right product": lambda w: torch.ones(3, 64) @ w.T,
    "cat": lambda w: torch.cat([w, w * 2]),
    "zeros_like": lambda w: torch.zeros_like(w) + w.new_ones(1),
    "item": lambda w: torch.tensor(w[1, 2].item()),
    "dlpack": torch.from_dlpack,
    "inner rows": lambda w: w[7:9, 3:].T,
    "tolist": lambda w: torch.tensor(w.tolist()),
    "numpy": lambda w: torch.tensor(w.detach().numpy()),
}
EDITS = {
    "scale": lambda w: w.div_(4),
    "remainder by a tensor": lambda w: w.__imod__(torch.tensor(0.01)),
    "through data": lambda w: w.data.mul_(2).add_(1),
    "one row": lambda w: w[3].zero_(),
    "setitem": lambda w: w.__setitem__((slice(2, 9), 4), 7.0),
    "add tensor": lambda w: w.add_(torch.linspace(0, 1, 64)),
    "by itself": lambda w: w.mul_(w),
    "copy": lambda w: w.copy_(torch.full((160, 64), 0.01)),
    "assign data": lambda w: setattr(w, "data", w.data * 3),
    "random": lambda w: w.normal_(std=0.1, generator=torch.Generator().manual_seed(0)),
    "many times": lambda w: [w.mul_(1.01) for _ in range(40)],
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.embed_tokens.weight"])
def test_uses(stream, tiny, name, exact, mode):
    model = stream(tiny, exact=exact)
    with mode():
        results = {kind: use(model.get_parameter(name)) for kind, use in USES.items()}
    model(input_ids=IDS)  # Overwrites the ring.
    weight = reference(tiny).get_parameter(name).detach()
    for kind, use in USES.items():
        torch.testing.assert_close(results[kind].clone(), use(weight), msg=kind)


@pytest.mark.parametrize(
    "options",
    [{}, {"exact": True}, {"host_memory": "auto"}, {"host_memory": "auto", "dtype": torch.float64}],
    ids=["sliced", "whole", "kept", "converted"],
)
@pytest.mark.parametrize("edit", EDITS)
def test_a_change_in_place_lasts(stream, tiny, edit, options):
    model, loaded = stream(tiny, **options), reference(tiny, dtype=options.get("dtype"))
    model(input_ids=IDS)
    with torch.no_grad():
        for each in (model, loaded):
            EDITS[edit](each.model.layers[1].mlp.up_proj.weight)
        expected = loaded(input_ids=IDS).logits
    for _ in range(2):
        torch.testing.assert_close(model(input_ids=IDS).logits, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kept", "converted"])
@torch.no_grad()
def test_requests_share_a_model_whose_weights_have_all_changed(stream, tiny, dtype):
    model, loaded = stream(tiny, host_memory="auto", dtype=dtype), reference(tiny, dtype=dtype)
    model(input_ids=IDS)
    for weight in (*model.parameters(), *loaded.parameters()):
        weight.mul_(0.5)
    read_before = model.feed.stats().bytes_read
    for future in at_once(model, [partial(model, input_ids=IDS)] * 2):
        torch.testing.assert_close(future.result().logits, loaded(input_ids=IDS).logits)
    assert model.feed.stats().bytes_read == read_before


@torch.no_grad()
def test_a_request_that_was_waiting_gets_the_weight_as_it_was(stream, tiny):
    weight = stream(tiny, host_memory="auto", dtype=torch.float64).model.norm.weight
    provider, (piece,) = weight.state.provider, weight.state.pieces
    before = weight.clone()
    weight.mul_(2)
    with provider.pipeline.lifecycle.turn():
        assert torch.equal(provider.borrow(piece), before)


def test_a_view_sees_a_later_change(stream, tiny):
    weight = stream(tiny).model.norm.weight
    view, before = weight[:4], weight[:4].clone()
    weight.mul_(2)
    assert torch.equal(view, before * 2)


def test_one_row_reads_one_row(stream, tiny):
    model = stream(tiny)
    assert f"{model.lm_head.weight[5, 2]:.3f}" == f"{reference(tiny).lm_head.weight[5, 2]:.3f}"
    assert model.feed.stats().bytes_read == 64 * 4


def test_a_write_through_numpy_is_not_lost_in_silence(stream, tiny):
    with pytest.raises(ValueError, match="read-only"):
        stream(tiny).model.norm.weight.numpy()[0] = 1


def test_a_parent_may_read_its_childs_weight(stream, tiny):
    def reach_across(model):
        far = model.model.layers[3].mlp.down_proj
        model.model.layers[0].register_forward_hook(lambda _, __, out: out + far.weight[:, 0])
        return model

    model, loaded = reach_across(stream(tiny)), reach_across(reference(tiny))
    for _ in range(3):
        torch.testing.assert_close(
            model(input_ids=IDS).logits, loaded(input_ids=IDS).logits.detach()
        )


def test_a_foreign_kernel_gets_a_valid_address(stream, tiny):
    address = stream(tiny).model.norm.weight.data_ptr()
    assert list((ctypes.c_float * 64).from_address(address)) == (
        reference(tiny).model.norm.weight.tolist()
    )


def test_a_resident_layer_still_follows_its_parameters(stream, tiny):
    """Its `forward` is a short way, which must not hold on to the weight that it began with."""
    model, loaded = stream(tiny, host_memory="auto"), reference(tiny)
    model(IDS)
    for each in (model, loaded):
        mlp = each.model.layers[0].mlp
        mlp.gate_proj.weight = torch.nn.Parameter(mlp.gate_proj.weight * 2)
        mlp.up_proj.bias = torch.nn.Parameter(torch.ones(mlp.up_proj.out_features))
        torch.nn.utils.parametrize.register_parametrization(
            mlp.down_proj, "weight", torch.nn.Tanh()
        )
    assert "forward" in vars(model.model.layers[0].mlp.down_proj)
    torch.testing.assert_close(model(IDS).logits, loaded(IDS).logits.detach())


class Doubling(torch.nn.Linear):
    def forward(self, x):
        return 2 * torch.nn.functional.linear(x, self.weight, self.bias)


@pytest.mark.parametrize("change", ["its class", "the class's forward"])
def test_a_resident_layer_runs_a_forward_that_the_user_put_in(stream, tiny, monkeypatch, change):
    model, loaded = stream(tiny, host_memory="auto"), reference(tiny)
    before = model(IDS).logits
    if change == "its class":
        for each in (model, loaded):
            each.model.layers[0].mlp.down_proj.__class__ = Doubling
    else:
        monkeypatch.setattr(torch.nn.Linear, "forward", Doubling.forward)
    assert not torch.equal(model(IDS).logits, before)
    torch.testing.assert_close(model(IDS).logits, loaded(IDS).logits.detach())
