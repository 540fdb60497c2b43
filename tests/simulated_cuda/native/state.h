// What the tests can set and read. `State` in ../device.py mirrors it, field for field.
#pragma once

#include <cstdint>
#include <mutex>
#include <string>

namespace simulated {

constexpr int kDevices = 2;

struct State {
  // Settings.
  int64_t capacity;               // Bytes of device memory, which both devices share.
  int64_t pinnable;               // Bytes of host memory that may be registered at once.
  int64_t link_bytes_per_second;  // Above 0, work takes virtual time. At 0, it ends at random.
  int64_t garbles_pinned;         // Whether a copy from registered memory delivers a wrong byte.
  int64_t garbles_pageable;       // The same, from any other host memory.
  int64_t lacks_float8;           // Whether kernels refuse 8-bit floats, as Apple's do.
  double kernel_seconds;          // The virtual time of each kernel.
  // Counts.
  int64_t launches;
  int64_t syncs;
  int64_t pinned_bytes_sent;
  int64_t pageable_bytes_sent;
  int64_t bytes_received;
  int64_t allocated;
  int64_t peak;
  int64_t largest_allocation;
  int64_t registered;    // Bytes.
  int64_t devices_used;  // A bit for each device on which CUDA would have made a context.
  double now;            // The host's virtual clock. It moves only while the host waits.
};

// Tensors are freed during interpreter exit, so what they need is never destroyed.
inline State state;
inline auto& mutex = *new std::recursive_mutex;
inline auto& faults = *new std::string;
using Lock = std::lock_guard<std::recursive_mutex>;

inline thread_local int current_device = 0;

// For what a real GPU would get wrong in silence. The test that is running fails at its end.
inline void report(const std::string& fault) {
  Lock lock(mutex);
  // Each is kept once, so that the list stays short and a common fault cannot hide a rare one.
  if (("\n" + faults).find("\n" + fault + "\n") == std::string::npos) faults += fault + "\n";
}

inline void use_device(int device) {
  Lock lock(mutex);
  state.devices_used |= 1 << device;
}

}  // namespace simulated
