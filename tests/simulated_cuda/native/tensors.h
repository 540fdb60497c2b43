// Making `cuda` tensors, showing their bytes to CPU kernels, and copying them.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include "backend.h"

namespace simulated {

using at::Tensor;
using c10::DispatchKey;
using c10::IntArrayRef;
using std::optional;

inline Tensor empty(IntArrayRef size, optional<c10::ScalarType> dtype, optional<c10::Layout>,
                    optional<Device> device, optional<bool>, optional<c10::MemoryFormat> format) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_generic(size, &device_allocator, c10::DispatchKeySet(DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<c10::ScalarType> dtype,
                            optional<c10::Layout>, optional<Device> device, optional<bool>) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(size, stride, &device_allocator,
                                           c10::DispatchKeySet(DispatchKey::CUDA),
                                           c10::dtype_or_default(dtype));
}

inline char* base_of(const Tensor& tensor) {
  return static_cast<char*>(tensor.storage().data_ptr().get());
}

inline char* start_of(const Tensor& tensor) {
  return base_of(tensor) + tensor.storage_offset() * tensor.itemsize();
}

// From its first element to its last.
inline std::string_view bytes_of(const Tensor& tensor) {
  auto size = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  return {start_of(tensor), size};
}

inline void note_access(const Tensor& tensor, Work work, bool writes, const std::string& name) {
  note_access(base_of(tensor), {bytes_of(tensor), work, writes}, name);
}

// CPU tensors on the bytes of `cuda` ones. Those that share a storage still do.
class CpuAliases {
 public:
  Tensor of(const Tensor& tensor) {
    if (!tensor.is_cuda()) return tensor;
    size_t size = tensor.storage().nbytes();
    TORCH_CHECK(!tensor.numel() || (base_of(tensor) && contains({base_of(tensor), size}, bytes_of(tensor))),
                "CUDA error: an illegal memory access was encountered");
    TORCH_CHECK_TYPE(!(state.lacks_float8 && c10::isFloat8Type(tensor.scalar_type())),
                     "This device does not have support for ", tensor.scalar_type());
    c10::Storage& storage = storages_[tensor.storage().unsafeGetStorageImpl()];
    if (!storage) {
      c10::DataPtr borrowed(base_of(tensor), Device(c10::kCPU));
      storage = c10::Storage({}, size, std::move(borrowed), c10::GetCPUAllocator(), true);
    }
    Tensor alias = at::detail::make_tensor<c10::TensorImpl>(
        c10::Storage(storage), c10::DispatchKeySet(DispatchKey::CPU), tensor.dtype());
    alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                       tensor.storage_offset());
    return alias;
  }

 private:
  std::map<c10::StorageImpl*, c10::Storage> storages_;
};

inline void raise_pending_error() {
  Status error = std::exchange(pending_error, kSuccess);
  TORCH_CHECK(error == kSuccess, "CUDA error: status ", int(error), " of an earlier call");
}

// Returns the work. Needs the mutex.
inline Work cross_the_link(Tensor& to, const Tensor& from, int stream, bool non_blocking) {
  const Tensor& on_host = to.is_cuda() ? from : to;
  Pinning pinning = pinning_of(bytes_of(on_host));
  TORCH_CHECK(pinning != Pinning::kPart, "CUDA error: invalid argument (the edge of pinned memory)");
  bool is_pinned = pinning == Pinning::kWhole;
  double rate = state.link_bytes_per_second;
  Work work = launch(stream, rate ? to.nbytes() / rate : 0);
  if (!to.is_cuda()) {
    state.bytes_received += to.nbytes();
  } else {
    (is_pinned ? state.pinned_bytes_sent : state.pageable_bytes_sent) += to.nbytes();
    if (is_pinned ? state.garbles_pinned : state.garbles_pageable) *start_of(to) ^= 1;
    if (is_pinned && non_blocking) uploads.push_back({work, bytes_of(from), digest_of(bytes_of(from))});
  }
  return work;
}

inline Tensor& copy_(Tensor& to, const Tensor& from, bool non_blocking) {
  if (!to.numel()) return to;
  CpuAliases aliases;
  aliases.of(to).copy_(aliases.of(from));

  Lock lock(mutex);
  int stream = current_stream((to.is_cuda() ? to : from).get_device());
  bool on_device = to.is_cuda() && from.is_cuda();
  Work work = on_device ? launch(stream, state.kernel_seconds)
                        : cross_the_link(to, from, stream, non_blocking);
  note_access(from, work, false, "copy_");
  note_access(to, work, true, "copy_");
  if (!on_device && !non_blocking) synchronize_stream(stream);
  return to;
}

inline void record_stream(Tensor& tensor, Stream stream) {
  Guard().recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
}

}  // namespace simulated
