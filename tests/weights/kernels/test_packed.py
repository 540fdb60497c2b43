"""Quantized weights in every kind of product, in every other use, and in the budgets."""

import shutil
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from layerfeed import plan
from layerfeed.models.running.feed import runtime_of
from layerfeed.weights.kernels.cpu import entry
from tests.support.checkpoints import IDS, edit_tensors, reference, weight_bytes
from tests.support.quantized import MOE, write_fp8, write_gptq
from tests.weights.kernels.products import always, kernels_used, never

FIXTURES = Path(__file__).parents[2] / "fixtures" / "quantized"
NAME = "model.layers.0.mlp.down_proj.weight"
PRODUCTS = {
    "linear": lambda w, x, y, b: functional.linear(x, w, b),
    "linear of a vector": lambda w, x, y, b: functional.linear(x[0, 0], w),
    "matmul": lambda w, x, y, b: x @ w.T,
    "addmm": lambda w, x, y, b: torch.addmm(b, x[0], w.t()),
    "on the left": lambda w, x, y, b: w @ x.mT,
    "the other way": lambda w, x, y, b: y @ w,
}


@pytest.fixture(scope="module", params=["fp8", "gptq", "gptq-act-order", "awq"])
def folder(request, tmp_path_factory):
    if request.param == "fp8":
        return write_fp8(tmp_path_factory.mktemp("fp8"))
    return FIXTURES / request.param


@pytest.mark.parametrize("options", [{"least_cap": 1024}, {"host_memory": "auto"}], ids=str)
def test_each_kind_of_product(stream, folder, options):
    model = stream(folder, dtype="float32", **options)
    weight = model.get_parameter(NAME)
    assert (len(weight.state.pieces) > 1) == ("least_cap" in options)
    value = stream(folder, dtype="float32", exact=True).get_parameter(NAME).clone()
    rows, columns = value.shape
    for tokens, usual in ((3, "fused"), (100, "expanding")):
        operands = torch.randn(2, tokens, columns), torch.randn(tokens, rows), torch.randn(rows)
        for name, product in PRODUCTS.items():
            kernels_used(model).clear()
            found, expected = product(weight, *operands), product(value, *operands)
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
            assert found.is_contiguous()
            (kernel,) = kernels_used(model)
            if name == "the other way":
                assert kernel == "expanding"
            else:
                assert kernel in ("fused", usual)
                assert name != "linear" or kernel == usual


@pytest.mark.parametrize(("tokens", "kernel"), [(8, "fused"), (17, "expanding")])
def test_a_cpu_with_instructions_for_16_bits(stream, folder, monkeypatch, tokens, kernel):
    monkeypatch.setattr(entry, "has_instructions", lambda _: False)
    ids = torch.arange(3, 3 + tokens)[None]
    exact = stream(folder, dtype="bfloat16", exact=True)(ids).logits
    model = stream(folder, dtype="bfloat16", host_memory="auto", upcast_is_faster=never)
    torch.testing.assert_close(model(ids).logits, exact, rtol=0, atol=exact.abs().max() / 50)
    assert kernels_used(model).keys() == {kernel}


def test_operands_that_do_not_fit_get_torchs_errors(stream, folder):
    model = stream(folder, dtype="float32", host_memory="auto")
    model(IDS)
    weight = model.get_parameter(NAME)
    rows, columns = weight.shape
    runtime = runtime_of(model)
    with runtime.turn(), runtime.one_pass(model, {}):
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            functional.linear(torch.ones(1, columns + 1), weight)
        with pytest.raises(RuntimeError, match="dtype"):
            functional.linear(torch.ones(1, columns).double(), weight)
        assert functional.linear(torch.ones(0, columns), weight).shape == (0, rows)


def test_an_input_that_is_not_plain_memory_is_left_to_torch(stream, folder):
    weight = stream(folder, dtype="float32", host_memory="auto").get_parameter(NAME)
    x = torch.randn(3, weight.shape[1])
    torch.testing.assert_close(
        functional.linear(x.to_sparse(), weight), functional.linear(x, weight)
    )


def test_a_function_mode_sees_each_linear_layer(stream, folder):
    class Counting(TorchFunctionMode):
        linears = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.linears += function is functional.linear
            return function(*args, **kwargs or {})

    model = stream(folder, dtype="float32", host_memory="auto")
    before = model(IDS).logits
    with Counting() as mode:
        assert torch.equal(model(IDS).logits, before)
    assert mode.linears == sum(isinstance(each, torch.nn.Linear) for each in model.modules())


def test_autocast(stream, folder):
    model = stream(folder, dtype="float32", host_memory="auto", upcast_is_faster=always)
    exact = stream(folder, dtype="float32", exact=True)
    with torch.autocast("cpu", torch.bfloat16):
        expected = exact(IDS).logits
        for _ in range(2):
            found = model(IDS).logits
            torch.testing.assert_close(found, expected, rtol=0, atol=expected.abs().max() / 30)
    assert kernels_used(model).keys() == {"fused"}


@pytest.mark.parametrize("budget", ["min", "auto"])
def test_a_change_in_place_reaches_the_product(stream, folder, budget):
    model = stream(folder, dtype="float32", host_memory=budget)
    exact = stream(folder, dtype="float32", exact=True)
    before = [model(IDS).logits for _ in range(2)][-1]
    for each in (model, exact):
        each.get_parameter(NAME).mul_(3)
    assert not torch.allclose(model(IDS).logits, before, atol=1e-3)
    torch.testing.assert_close(model(IDS).logits, exact(IDS).logits)


def test_no_room_is_kept_for_expansions(stream, folder):
    assert runtime_of(stream(folder, exact=True)).pipeline.allocation.scratch > 0
    for budget in ("min", "auto"):
        model = stream(folder, host_memory=budget)
        assert runtime_of(model).pipeline.allocation.scratch == 0
    planned = plan(folder, device="cpu")
    assert planned.host_bytes == model.feed.stats().host_bytes
    assert planned.host_bytes - runtime_of(model).pipeline.allocation.tile < 1.05 * weight_bytes(
        folder
    )
    assert planned.seconds_per_token > 0


@pytest.mark.parametrize(("name", "released"), [("gptq", 25_408), ("awq", 25_344)])
def test_the_least_budget_of_the_first_release_still_works(stream, name, released):
    assert (
        stream(FIXTURES / name, dtype="float32", host_memory=released)(IDS).logits.isfinite().all()
    )


def test_any_other_use_expands_it_with_a_warning(stream, folder, caplog):
    model = stream(folder, host_memory="auto")
    model(IDS)
    assert "beyond the budget" not in caplog.text
    assert torch.equal(
        model.get_parameter(NAME) + 0, stream(folder, exact=True).get_parameter(NAME) + 0
    )
    assert caplog.text.count("beyond the budget") == 1


def test_planning_with_exact_takes_zeros_for_a_valid_g_idx():
    assert plan(FIXTURES / "gptq", device="cpu", exact=True).seconds_per_token > 0


def test_a_format_that_no_kernel_reads_stays_within_the_tile(stream, tmp_path):
    folder = write_fp8(tmp_path)

    def as_fnuz(tensors):
        kinds = {torch.float8_e4m3fn: torch.float8_e4m3fnuz}
        return {
            k: (v.float() / 2).to(kinds[v.dtype]) if v.dtype in kinds else v
            for k, v in tensors.items()
        }

    edit_tensors(folder / "model.safetensors", as_fnuz)
    model = stream(folder, dtype="float32")
    torch.testing.assert_close(
        model(IDS).logits, stream(folder, dtype="float32", exact=True)(IDS).logits
    )
    assert kernels_used(model).keys() == {"the plain path"}


def test_tensors_at_odd_offsets_in_their_file(stream, tmp_path):
    folder = shutil.copytree(FIXTURES / "awq", tmp_path / "awq")
    expected = stream(folder, host_memory="auto", upcast_is_faster=always)(IDS).logits
    content = (folder / "model.safetensors").read_bytes()
    size = int.from_bytes(content[:8], "little")
    shifted = (size + 1).to_bytes(8, "little") + content[8 : 8 + size] + b" " + content[8 + size :]
    (folder / "model.safetensors").write_bytes(shifted)
    model = stream(folder, host_memory="auto", upcast_is_faster=always)
    for _ in range(2):
        torch.testing.assert_close(model(IDS).logits, expected)
    assert kernels_used(model).keys() == {"fused"}


def test_gptq_experts_that_transformers_joins(stream, tmp_path):
    """Each expert's gate and up matrices become one weight, of their transposes."""
    folder = write_gptq(tmp_path, MOE)
    model = stream(folder, dtype="float32")
    expected = reference(tmp_path / "plain", experts_implementation="eager")(IDS).logits
    torch.testing.assert_close(model(IDS).logits, expected)
    assert kernels_used(model)["fused"] > 2 * 3 * 2
    assert runtime_of(model).pipeline.allocation.scratch == 0
