"""Products and kernels that models use only on a GPU."""

import ctypes
import operator

import pytest
import torch
from transformers.models.mamba import modeling_mamba
from transformers.models.rwkv import modeling_rwkv

from layerfeed import LayerfeedError
from tests.support.checkpoints import IDS, assert_right, reference, write_llama

PRODUCTS = {
    "mm": lambda x, w: torch.mm(x, w.T),
    "method": lambda x, w: x.mm(w.t()),
    "on the left": lambda x, w: torch.mm(w, x.T),
    "linalg": lambda x, w: torch.linalg.matmul(x, w.T),
    "addmm": lambda x, w: x.new_ones(len(w)).addmm(x, w.T),
    "out_dtype": lambda x, w: torch.mm(x, w.T, out_dtype=torch.float32),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_sliced_matrix_is_not_assembled(on_gpu, tiny, caplog, name):
    weight = on_gpu(tiny, dtype="float16").lm_head.weight
    whole = reference(tiny, dtype="float16").lm_head.weight.detach().cuda()
    assert len(weight.state.pieces) > 1
    x = torch.randn(3, whole.shape[1]).half().cuda()
    torch.testing.assert_close(PRODUCTS[name](x, weight), PRODUCTS[name](x, whole))
    assert "needed whole" not in caplog.text


@pytest.mark.parametrize(
    "view",
    [lambda w: w[0], lambda w: w[0, :, None].expand(-1, 4), lambda w: w[:5, ::3], lambda w: w.T],
    ids=["row", "repeated", "with gaps", "transposed"],
)
def test_the_address_that_triton_takes_fits_the_strides(on_gpu, tiny, simulator, view):
    name = "model.layers.0.mlp.up_proj.weight"
    weight = view(on_gpu(tiny, exact=True).get_parameter(name))
    expected = view(reference(tiny).get_parameter(name).detach())
    last = [size - 1 for size in weight.shape]
    offset = sum(map(operator.mul, last, weight.stride())) * weight.itemsize
    assert ctypes.c_float.from_address(weight.data_ptr() + offset).value == expected[*last]


@pytest.mark.parametrize(
    ("kind", "code", "function"),
    [
        ("mamba", modeling_mamba, "causal_conv1d_fn"),
        ("mamba", modeling_mamba, "mamba_selective_scan"),
        ("rwkv", modeling_rwkv, "rwkv_linear_attention"),
    ],
)
def test_an_extension_is_given_real_tensors(
    on_gpu, tmp_path, simulator, monkeypatch, kind, code, function
):
    plain, addresses = getattr(code, function), []

    def extension(*args, **kwargs):
        tensors = filter(torch.is_tensor, (*args, *kwargs.values()))
        addresses.extend(simulator.take_address(each) for each in tensors if each.is_cuda)
        return plain(*args, **kwargs)

    monkeypatch.setattr(code, function, extension)
    folder = write_llama(tmp_path, kind=kind)
    assert_right(on_gpu(folder), folder)
    assert len(addresses) > 16
    assert all(addresses)


def test_an_unknown_extension_gets_an_error_and_no_null_pointer(on_gpu, tiny, simulator):
    model = on_gpu(tiny)
    norm = model.model.norm
    with (
        norm.register_forward_pre_hook(lambda *_: simulator.take_address(norm.weight[1:])),
        pytest.raises(LayerfeedError, match=r"C\+\+ extension.*Uninstall"),
    ):
        model(IDS.cuda())
    assert_right(model, tiny)
