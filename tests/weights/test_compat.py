"""What we rely on in torch's private parts, and what happens when one of them is gone."""

import contextlib
import weakref

import numpy as np
import pytest
import torch
from torch import Tensor

from layerfeed import LayerfeedError
from layerfeed.common.hooks import Hook, warn_once
from layerfeed.weights import compat
from layerfeed.weights.autograd import untracked
from layerfeed.weights.kernels.cpu.target import has_instructions
from tests.support.checkpoints import IDS, assert_right

aten = torch.ops.aten
CPU = torch.device("cpu")


class Hollow(Tensor):
    """Notes the operations that reach it, and answers them with zeros."""

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args[0].seen.append(op)
        return torch.zeros(args[0].shape)


class Watching(Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return ("caught", func)


def hollow(like=None):
    tensor = compat.tensor_without_data(Hollow, torch.empty(2, 3) if like is None else like, CPU)
    tensor.seen = []
    return tensor


def test_a_tensor_without_data_has_the_layout_and_takes_no_memory():
    like = torch.empty((1 << 24, 1 << 24), dtype=torch.bfloat16, device="meta")[1:].T
    tensor = hollow(like)
    assert (tensor.shape, tensor.stride(), tensor.dtype) == (like.shape, like.stride(), like.dtype)
    assert (tensor.storage_offset(), tensor.device) == (1 << 24, CPU)


def test_its_operations_reach_its_dispatch_and_the_results_stay_plain():
    tensor = hollow()
    assert type(tensor.sin()) is Tensor
    tensor.half()
    assert tensor.seen == [aten.sin.default, compat.CAST]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_shared_memory_is_told_by_the_storage(device):
    whole = torch.empty(4, 4, device=device)
    assert compat.shares_memory(whole[0], whole[1].view(torch.uint8))
    assert not compat.shares_memory(whole, whole.clone())


@pytest.mark.parametrize("mode", [contextlib.nullcontext(), CPU], ids=["plain", "in a mode"])
def test_subclasses_can_be_turned_off_and_on_again(mode):
    watching = torch.ones(1).as_subclass(Watching)
    with mode, compat.subclasses_off():
        assert type(watching.sin()) is Tensor
        with compat.subclasses_on():
            assert watching.sin() == ("caught", Tensor.sin)
        assert type(watching.sin()) is Tensor


def test_properties_arrive_as_the_getters_that_are_listed():
    watching = torch.ones(1).as_subclass(Watching)
    asked = [getattr(watching, name) for name in ("shape", "dtype", "device", "ndim")]
    asked += [watching.requires_grad, watching.size(), watching.dim(), watching.numel()]
    asked += [watching.is_floating_point()]
    assert {func for _, func in asked} == compat.DESCRIPTIONS


def test_amx_can_be_asked_for_on_any_cpu():
    assert has_instructions("amx-tile") or not compat.ask_for_amx()


def test_a_guarded_address_raises_the_error_that_is_recognised():
    tensor = torch.ones(1)
    compat.guard_address(tensor)
    with pytest.raises(RuntimeError) as raised:
        tensor.add_(1)
    assert compat.is_missing_address(raised.value)


def test_data_can_be_set_on_a_tensor_without_any():
    tensor = hollow()
    compat.set_data(tensor, hollow(torch.empty(5, dtype=torch.float64)))
    assert (tensor.shape, tensor.dtype, tensor.seen) == ((5,), torch.float64, [])


def test_a_schema_tells_which_arguments_are_written():
    assert compat.writes_in_place(aten.mul_.Tensor)
    assert not compat.writes_in_place(aten.mul.Tensor)
    assert not compat.writes_in_place(aten.t.default)
    assert compat.written_arguments(aten.mul_.Tensor, ("a", "b"), {}) == ["a"]
    assert compat.written_arguments(aten.mul.out, ("a", "b"), {"out": "c"}) == ["c"]
    assert compat.written_arguments(aten.t.default, ("a",), {}) == []


def test_each_method_that_writes_or_views_with_a_second_tensor_is_known_by_its_name():
    """The schemas of the aten operations behind the methods are the reference."""
    missed, checked = set(), set()
    for name in set(dir(Tensor)) & {name.split("::")[1].split(".")[0] for name in all_op_names()}:
        for overload in getattr(aten, name).overloads():
            first, *others = getattr(getattr(aten, name), overload)._schema.arguments or [None]
            takes_two = any(str(each.type) == "Tensor" and not each.is_out for each in others)
            if takes_two and first.alias_info and str(first.type) == "Tensor":
                checked.add(name)
                if not compat.may_alias_first_argument(getattr(Tensor, name)):
                    missed.add(name)
    assert {"add_", "view_as", "__iand__"} <= checked
    assert missed == set()
    assert not compat.may_alias_first_argument(Tensor.__add__)


def all_op_names():
    return [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]


def test_matmul_chooses_its_kernel_by_requires_grad():
    """That is why a borrowed weight is marked as its loaded twin would be."""

    def operations(requires_grad):
        weight = torch.ones(4, 4, requires_grad=requires_grad)
        with torch.no_grad(), torch.profiler.profile(acc_events=True) as profile:
            torch.matmul(torch.ones(3, 2, 4).transpose(0, 1), weight)
        return {event.name for event in profile.events()} & {"aten::mm", "aten::bmm"}

    assert (operations(True), operations(False)) == ({"aten::mm"}, {"aten::bmm"})


def test_a_modules_tables_are_what_it_reads():
    shared, new = torch.nn.BatchNorm1d(1), torch.ones(1)
    assert compat.children_of(torch.nn.Sequential(shared, shared)) == {"0": shared, "1": shared}
    compat.parameters_of(shared)["weight"] = compat.buffers_of(shared)["running_mean"] = new
    assert shared.weight is shared.running_mean is new


@pytest.mark.parametrize("allowed", [False, True])
@pytest.mark.parametrize("how", [lambda m: m.half(), lambda m: m.to(torch.float16)])
def test_conversions_are_intercepted_also_through_a_parent(allowed, how):
    layer = torch.nn.Linear(1, 1)
    compat.intercept_conversions(layer, lambda module, _: module is layer and allowed)
    how(torch.nn.Sequential(layer))
    assert (layer.weight.dtype == torch.float16) is allowed


def test_the_errors_of_the_allocator_are_told_from_those_of_the_input():
    with pytest.raises(RuntimeError) as too_large:
        torch.empty(1 << 60, dtype=torch.uint8)
    with pytest.raises(RuntimeError) as misshapen:
        torch.ones(2) + torch.ones(3)
    for is_of_its_kind in (compat.is_out_of_memory, compat.is_fault_of_the_machine):
        assert is_of_its_kind(too_large.value)
        assert not is_of_its_kind(misshapen.value)


@pytest.fixture
def without(monkeypatch):
    """Makes a hook look for a name that torch lacks. torch itself still needs the real one."""

    def remove(name):
        hook = getattr(compat, name)
        monkeypatch.setattr(compat, name, Hook(hook.library, f"{hook.name}_gone", hook.feature))

    warn_once.cache_clear()
    yield remove
    warn_once.cache_clear()


ESSENTIAL = ["WRAPPER_SUBCLASS", "IS_ALIAS", "SUBCLASSES_OFF", "SCHEMA"]
ESSENTIAL += ["PARAMETERS", "BUFFERS", "CHILDREN"]
GUARDS = ["ADDRESS_GUARD", "APPLY"]


def test_each_hook_is_tried_without():
    hooks = {name for name, value in vars(compat).items() if isinstance(value, Hook)}
    others = ["SUBCLASSES_ON", "SET_DATA", "ASK_FOR_AMX", "IN_A_TRANSFORM"]
    assert hooks == {*ESSENTIAL, *GUARDS, *others}


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_a_modules_hooks_are_noticed(kind, monkeypatch):
    module, everywhere = torch.nn.ReLU(), torch.nn.modules.module
    monkeypatch.setattr(everywhere, "_global_is_full_backward_hook", None)  # Registering sets it.
    for register in (
        getattr(module, f"register_{kind}_hook"),
        getattr(everywhere, f"register_module_{kind}_hook"),
    ):
        with register(print):
            assert compat.has_hooks(module)
        assert not compat.has_hooks(module)


@pytest.mark.parametrize("name", ["OWN_HOOKS", "GLOBAL_HOOKS"])
def test_without_a_table_of_hooks(name, monkeypatch):
    *others, last = getattr(compat, name)
    gone = Hook(last.library, f"{last.name}_gone", last.feature)
    monkeypatch.setattr(compat, name, (*others, gone))
    with pytest.raises(LayerfeedError, match="through experts cannot work"):
        compat.has_hooks(torch.nn.ReLU())


def test_transforms_are_noticed(without, caplog):
    assert not compat.is_in_a_transform()
    assert torch.vmap(lambda x: x * compat.is_in_a_transform())(torch.ones(1))
    without("IN_A_TRANSFORM")
    assert not compat.is_in_a_transform()
    assert "is off: it needs" in caplog.text


@pytest.mark.parametrize("name", ESSENTIAL)
def test_without_an_essential_hook_the_error_names_it(stream, tiny, without, name):
    without(name)
    with pytest.raises(LayerfeedError, match=r"_gone`, which torch \S+ has removed.*Upgrade"):
        stream(tiny)(input_ids=IDS)


@pytest.mark.parametrize("name", GUARDS)
def test_without_a_guard_the_model_runs_and_says_so_once(stream, tiny, without, caplog, name):
    without(name)
    assert_right(stream(tiny), tiny)
    assert caplog.text.count("is off: it needs") == 1


def test_only_what_needs_a_hook_fails_without_it(stream, tiny, without, caplog):
    without("SUBCLASSES_ON")
    without("SET_DATA")
    without("ASK_FOR_AMX")
    model = stream(tiny)
    assert_right(model, tiny)
    assert "it needs" not in caplog.text
    with pytest.raises(LayerfeedError, match="subclasses are turned off"), compat.subclasses_off():
        model(input_ids=IDS)
    with pytest.raises(LayerfeedError, match="Assigning to the `data`"):
        model.model.norm.weight.data = torch.ones(64)
    assert_right(model, tiny)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_untracked_gives_the_callers_mode_back(mode):
    def present_mode():
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    with mode():
        before = present_mode()
        with untracked():
            assert present_mode() == (False, False)
        assert present_mode() == before


def test_a_view_lets_go_of_its_memory():
    array = np.zeros(6)
    is_alive = weakref.ref(array)
    view = torch.from_numpy(array).view(2, 3)[1]
    del array
    assert is_alive() is not None
    compat.let_go_of_memory(view)
    assert is_alive() is None
