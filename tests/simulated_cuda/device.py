"""The simulated device as the tests see it: settings to change, and counts and faults to read."""

import ctypes
import gc
from ctypes import POINTER, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p

T4, H100 = (7, 5), (9, 0)  # Compute capabilities.
simulator = None  # The one instance, once it has been loaded.


class State(ctypes.Structure):
    """native/state.h explains each field."""

    _fields_ = (
        ("capacity", c_int64),
        ("pinnable", c_int64),
        ("link_bytes_per_second", c_int64),
        ("garbles_pinned", c_int64),
        ("garbles_pageable", c_int64),
        ("lacks_float8", c_int64),
        ("kernel_seconds", c_double),
        ("launches", c_int64),
        ("syncs", c_int64),
        ("pinned_bytes_sent", c_int64),
        ("pageable_bytes_sent", c_int64),
        ("bytes_received", c_int64),
        ("allocated", c_int64),
        ("peak", c_int64),
        ("largest_allocation", c_int64),
        ("registered", c_int64),
        ("devices_used", c_int64),
        ("now", c_double),
    )
    __slots__ = ()  # So that a misspelt setting is an error.


class Simulator:
    """`math_attention` counts the calls of torch's attention that no fused kernel took."""

    def __init__(self, native):
        native.simulated_state.restype = POINTER(State)
        native.simulated_take_faults.restype = c_char_p
        native.simulated_take_address.restype = c_char_p
        native.simulated_take_address.argtypes = [c_void_p, POINTER(c_void_p)]
        native.simulated_host_register.argtypes = [c_void_p, c_size_t]
        native.simulated_host_unregister.argtypes = [c_void_p]
        native.simulated_set_generator.argtypes = [c_int, c_void_p]
        self.native = native
        self.state = native.simulated_state().contents
        self.reset()

    def reset(self, seed=1):
        """A T4 with 16 GB, on which nothing has been counted."""
        lasting = {name: getattr(self.state, name) for name in ("allocated", "registered", "now")}
        settings = {"capacity": 16 * 10**9, "pinnable": 1 << 60, "peak": lasting["allocated"]}
        ctypes.pointer(self.state)[0] = State(**settings, **lasting)
        self.native.simulated_seed(seed)
        self.capability = T4
        self.math_attention = 0

    def leave_free(self, size):
        """Shrink the device, and measure its peak from here."""
        gc.collect()
        self.state.capacity = self.state.allocated + int(size)
        self.state.peak = self.state.allocated

    def take_faults(self):
        return self.native.simulated_take_faults().decode().splitlines()

    def take_problems(self):
        """The faults, and any memory that is still registered although nothing holds it."""
        if self.state.registered:
            gc.collect()
        left = [f"{self.state.registered} bytes are still registered"]
        return self.take_faults() + (left if self.state.registered else [])

    def take_address(self, tensor):
        """As a C++ extension takes it, past Python and the dispatcher."""
        address = c_void_p()
        if error := self.native.simulated_take_address(tensor._cdata, address):
            raise RuntimeError(error.decode())
        return address.value


def start(native):
    global simulator
    simulator = Simulator(native)
    return simulator
