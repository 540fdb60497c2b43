"""Every use of torch's private or undocumented parts. Each has a contract test.

A `Hook` is looked up when it is used. If it is gone, the feature that needs it says so.
"""

import contextlib
import gc
import re
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from layerfeed.common.hooks import Hook
from layerfeed.weights.copying import UnlessCopied

TensorT = TypeVar("TensorT", bound=Tensor)
TensorDict = dict[str, Tensor | None]
Conversion = Callable[[Tensor], Tensor]
ShouldConvert = Callable[[torch.nn.Module, Conversion], bool]

_STREAMING = "Streaming weights"
WRAPPER_SUBCLASS = Hook("torch", "Tensor._make_wrapper_subclass", _STREAMING)
IS_ALIAS = Hook("torch", "_C._is_alias_of", _STREAMING)
SUBCLASSES_OFF = Hook("torch", "_C.DisableTorchFunctionSubclass", _STREAMING)
SUBCLASSES_ON = Hook(
    "torch", "_C._EnableTorchFunction", "Calling a model where tensor subclasses are turned off"
)
ADDRESS_GUARD = Hook(
    "torch",
    "_C._set_throw_on_mutable_data_ptr",
    "The guard that stops a C++ extension from reading a streamed weight's empty address",
)
SET_DATA = Hook("torch", "Tensor.data.__set__", "Assigning to the `data` of a streamed weight")
SCHEMA = Hook("torch", "_schema", _STREAMING)
PARAMETERS = Hook("torch", "_parameters", _STREAMING)
BUFFERS = Hook("torch", "_buffers", _STREAMING)
CHILDREN = Hook("torch", "_modules", _STREAMING)
APPLY = Hook("torch", "nn.Module._apply", "The guard against moving or casting a streamed model")
_THROUGH_EXPERTS = "A backward pass through experts"
_KINDS_OF_HOOK = ("forward_pre", "forward", "backward_pre", "backward")
OWN_HOOKS = tuple(Hook("torch", f"_{kind}_hooks", _THROUGH_EXPERTS) for kind in _KINDS_OF_HOOK)
GLOBAL_HOOKS = tuple(
    Hook("torch", f"nn.modules.module._global_{kind}_hooks", _THROUGH_EXPERTS)
    for kind in _KINDS_OF_HOOK
)
IN_A_TRANSFORM = Hook(
    "torch", "_C._are_functorch_transforms_active", "The error for torch.func's transforms"
)
ASK_FOR_AMX = Hook("torch", "cpu._init_amx", "The kernel for AMX")

# What `to`, `half` and the like become. Despite its name it is in the stable core set of ATen.
CAST = torch.ops.aten._to_copy.default

# Only torch's allocators for CUDA and XPU have an exception of their own.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|allocate memory|not enough memory|ALLOC_FAILED|bad_alloc|Invalid buffer size"
)
_OF_THE_MACHINE = re.compile(r"alloc|CUDA|CUBLAS|cuDNN|HIP|MPS|XPU")
_NO_ADDRESS = "Cannot access data pointer of Tensor"

# They take a second tensor, but may return a view of the first.
_MAY_VIEW = frozenset(
    [
        *("__getitem__", "to", "type_as", "view_as", "expand_as", "reshape_as"),
        *("narrow", "tensor_split", "slice_inverse"),
    ]
)
_IN_PLACE_OPERATORS = frozenset(
    [
        *("__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__"),
        *("__ifloordiv__", "__imod__", "__ipow__", "__iand__", "__ior__", "__ixor__"),
        *("__ilshift__", "__irshift__"),
    ]
)
# As `__torch_function__` receives them: a property arrives as its getter.
DESCRIPTIONS = frozenset(
    [
        *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")),
        getattr(Tensor, "requires_grad").__get__,  # noqa: B009 (to mypy it is a bool)
        *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point),
    ]
)
SET_REQUIRES_GRAD = (Tensor.requires_grad_, getattr(Tensor, "requires_grad").__set__)  # noqa: B009


def tensor_without_data(cls: type[TensorT], like: Tensor, device: torch.device) -> TensorT:
    """An instance of a subclass with the layout of `like`, and no memory.

    Its class must define `__torch_dispatch__`, which torch then calls for every operation.
    """
    make = WRAPPER_SUBCLASS.require(torch)
    tensor: TensorT = make(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )
    return tensor


def shares_memory(one: Tensor, other: Tensor) -> bool:
    """Whether both lie in one storage. It works for meta tensors too."""
    return bool(IS_ALIAS.require(torch)(one, other))


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return getattr(tensor, "_base", None)


def let_go_of_memory(tensor: Tensor) -> None:
    """Make a tensor empty, and the one that it is a view of, since it keeps that alive."""
    for each in (tensor, base_of(tensor)):
        if each is not None:
            each.data = each.new_empty(0)


def subclasses_off() -> AbstractContextManager[None]:
    """Let operations pass by the `__torch_function__` of tensor subclasses."""
    context: AbstractContextManager[None] = SUBCLASSES_OFF.require(torch)()
    return context


def subclasses_on() -> AbstractContextManager[None]:
    """Undo `subclasses_off`, which a caller's own tensor subclass may have entered."""
    are_on = torch.overrides.has_torch_function((_Overriding(),))  # Or a mode is active.
    if are_on and SUBCLASSES_ON.find(torch) is None:
        return contextlib.nullcontext()
    context: AbstractContextManager[None] = SUBCLASSES_ON.require(torch)()
    return context


class _Overriding:
    """torch finds its `__torch_function__` unless those of subclasses are turned off."""

    @classmethod
    def __torch_function__(cls, *_: object) -> object:
        return NotImplemented


def is_in_a_transform() -> bool:
    """Whether torch.func's `grad`, `vmap` or the like is running."""
    ask = IN_A_TRANSFORM.find_or_warn(torch)
    return bool(ask and ask())


def guard_address(tensor: Tensor) -> None:
    """Make C++ code that asks for its address get an error, and not a null pointer."""
    if guard := ADDRESS_GUARD.find_or_warn(torch):
        guard(tensor)


def is_missing_address(error: RuntimeError) -> bool:
    """Whether this is the error that `guard_address` arranged."""
    return _NO_ADDRESS in str(error)


def set_data(tensor: Tensor, value: Tensor) -> None:
    """`tensor.data = value`, for a subclass that overrides that property."""
    with subclasses_off():
        SET_DATA.require(torch)(tensor, value)


def writes_in_place(op: Any) -> bool:
    """Whether an aten operation changes any of its arguments."""
    return bool(SCHEMA.require(op).is_mutable)


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Those arguments of an aten operation that it changes."""
    written = []
    for position, about in enumerate(SCHEMA.require(op).arguments):
        if about.alias_info and about.alias_info.is_write:
            written.append(args[position] if position < len(args) else kwargs.get(about.name))
    return written


def changes_first_argument(function: Callable[..., Any]) -> bool:
    """Whether a function of torch's Python API works in place.

    These have no schema, so it goes by torch's naming rules.
    """
    name = getattr(function, "__name__", "")
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def may_alias_first_argument(function: Callable[..., Any]) -> bool:
    """Whether such a function may change its first argument, or view it."""
    return getattr(function, "__name__", "") in _MAY_VIEW or changes_first_argument(function)


def uses_values_of_all(function: Callable[..., Any]) -> bool:
    """False for such a function as `type_as`, which takes only the layout of its second tensor."""
    return getattr(function, "__name__", "") not in _MAY_VIEW


def makes_a_like(function: Callable[..., Any]) -> bool:
    """Whether such a function takes only the layout of its first tensor, as `zeros_like` does."""
    name = getattr(function, "__name__", "")
    return name.startswith("new_") or name.endswith("_like")


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether a call of it, or the backward step of that, would run any hook."""
    has_own = any(hook.require(module) for hook in OWN_HOOKS)
    return has_own or any(hook.require(torch) for hook in GLOBAL_HOOKS)


def parameters_of(module: torch.nn.Module) -> TensorDict:
    """The module's own table. Writing there passes by the checks and hooks of `setattr`."""
    table: TensorDict = PARAMETERS.require(module)
    return table


def buffers_of(module: torch.nn.Module) -> TensorDict:
    table: TensorDict = BUFFERS.require(module)
    return table


def children_of(module: torch.nn.Module) -> dict[str, torch.nn.Module | None]:
    """Unlike `named_children`, it lists a module again under each of its names."""
    table: dict[str, torch.nn.Module | None] = CHILDREN.require(module)
    return table


def intercept_conversions(module: torch.nn.Module, should_convert: ShouldConvert) -> None:
    """Ask `should_convert` before `to`, `cuda`, `half` or the like changes this module."""
    if apply := APPLY.find_or_warn(torch):
        guarded = partial(_apply_if_allowed, module, should_convert)
        vars(module)["_apply"] = UnlessCopied(guarded, partial(apply, module))


def _apply_if_allowed(
    module: torch.nn.Module,
    should_convert: ShouldConvert,
    convert: Conversion,
    recurse: bool = True,
) -> torch.nn.Module:
    if should_convert(module, convert):
        APPLY.require(torch)(module, convert, recurse)
    return module


def ask_for_amx() -> bool:
    """Whether the system allows AMX. Linux ends a process that uses it without asking first."""
    return bool(ASK_FOR_AMX.require(torch)())


def is_out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))


def free_activations(error: Exception) -> None:
    """Free the tensors that the frames of the error's traceback hold."""
    link: BaseException | None = error
    while link:
        traceback.clear_frames(link.__traceback__)
        link = link.__context__
    if is_out_of_memory(error):
        gc.collect()


def is_fault_of_the_machine(error: RuntimeError) -> bool:
    """Whether an allocator, a driver or a device library failed, and not the input."""
    return bool(_OF_THE_MACHINE.search(str(error)))
