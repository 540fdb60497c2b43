// A CUDA kernel for every operator that has a CPU one. It checks devices, and runs that one.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <set>

#include "tensors.h"

namespace simulated {

using c10::IValue;
using Names = std::set<std::string>;

// They change a tensor's description, and their CPU kernels work on any device.
inline const Names kViews = {
    "aten::_reshape_alias", "aten::as_strided", "aten::is_set_to",       "aten::resize_",
    "aten::set_",           "aten::unfold",     "aten::view_as_complex", "aten::view",
    "aten::view_as_real"};
// The host waits for them, since it needs their result or its size.
inline const Names kSynchronous = {
    "aten::_local_scalar_dense", "aten::_unique",       "aten::_unique2", "aten::bincount",
    "aten::equal",               "aten::masked_select", "aten::nonzero",  "aten::repeat_interleave",
    "aten::unique_consecutive",  "aten::unique_dim"};
// They would otherwise choose among kernels that only a CUDA build has.
inline const Names kConvolutions = {"aten::convolution", "aten::convolution_backward"};

// Each device draws from a CPU generator of its own, which ../randomness.py owns.
inline auto& generators = *new std::array<at::Generator, kDevices>;

// One call of an operator.
class Kernel {
 public:
  explicit Kernel(const c10::OperatorHandle& op)
      : op_(op), name_(op.schema().name()), synchronizes_(kSynchronous.contains(name_)) {}

  void run(c10::Stack& stack) {
    const auto& parameters = op_.schema().arguments();
    IValue* arguments = &*stack.end() - parameters.size();
    for (size_t i = 0; i < parameters.size(); i++) {
      const c10::AliasInfo* alias = parameters[i].alias_info();
      arguments[i] = to_cpu(arguments[i], alias && alias->isWrite());
    }
    TORCH_CHECK(!mixes_cpu_, "Expected all tensors to be on the same device, but found ", *device_,
                " and cpu (", name_, ")");
    for (size_t i = 0; i < parameters.size(); i++) {
      if (parameters[i].name() == "generator") arguments[i] = generators[device_->index()];
    }
    if (name_ == "aten::histc") arguments[0] = arguments[0].toTensor().to(c10::kFloat);  // CUDA's takes integers.

    op_.callBoxed(stack);

    for (Operand& operand : operands_) keep_resized(operand);
    for (auto result = stack.end() - op_.schema().returns().size(); result != stack.end(); result++) {
      *result = to_cuda(*result);
    }
    raise_pending_error();
    Lock lock(mutex);
    Work work = launch(current_stream(device_->index()), state.kernel_seconds);
    for (const Operand& operand : operands_) note_access(operand.real, work, operand.is_written, name_);
    if (synchronizes_) synchronize_stream(work.stream);
  }

 private:
  struct Operand {
    Tensor real, alias;
    bool is_written;
  };

  IValue to_cpu(const IValue& value, bool is_written) {
    if (value.isTensor()) return alias_of(value.toTensor(), is_written);
    if (value.isTensorList()) {
      c10::List<Tensor> list;
      for (const Tensor& each : value.toTensorVector()) list.push_back(alias_of(each, is_written));
      return list;
    }
    if (value.isOptionalTensorList()) {
      c10::List<optional<Tensor>> indices;
      for (const auto& index : value.toOptionalTensorVector()) indices.push_back(index_alias(index));
      return indices;
    }
    if (value.isDevice() && value.toDevice().is_cuda()) {
      device_ = Device(c10::kCUDA, index_of(value.toDevice()));
      return Device(c10::kCPU);
    }
    TORCH_CHECK(!value.isGenerator(), "Expected a 'cuda' device type for generator but found 'cpu'");
    return value;
  }

  Tensor alias_of(const Tensor& tensor, bool is_written) {
    if (!tensor.defined()) return tensor;
    if (!tensor.is_cuda()) {
      mixes_cpu_ |= tensor.dim() || is_written;  // A scalar may be on the CPU.
      return tensor;
    }
    TORCH_CHECK(!device_ || *device_ == tensor.device(),
                "Expected all tensors to be on the same device, but found ", *device_, " and ",
                tensor.device(), " (", name_, ")");
    device_ = tensor.device();
    return operands_.emplace_back(tensor, aliases_.of(tensor), is_written).alias;
  }

  // Indices may be on the CPU, at the price of a blocking copy. A mask must be counted first.
  optional<Tensor> index_alias(const optional<Tensor>& index) {
    if (!index || !index->defined()) return index;
    synchronizes_ |= index->scalar_type() == c10::kBool || (index->is_cpu() && index->dim());
    return index->is_cuda() ? alias_of(*index, false) : *index;
  }

  // An `out` argument may have been given new memory.
  static void keep_resized(Operand& operand) {
    auto& [real, alias, is_written] = operand;
    if (is_written && (alias.sizes() != real.sizes() || base_of(alias) != base_of(real))) {
      real.resize_(alias.sizes());
      CpuAliases().of(real).copy_(alias);
    }
  }

  IValue to_cuda(const IValue& value) {
    if (value.isTensorList()) {
      c10::List<Tensor> list;
      for (const Tensor& each : value.toTensorVector()) list.push_back(to_cuda(each).toTensor());
      return list;
    }
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const Tensor& result = value.toTensor();
    for (const Operand& operand : operands_) {
      if (operand.alias.is_same(result)) return operand.real;
    }
    Tensor made = empty_strided(result.sizes(), result.strides(), result.scalar_type(), {}, device_, {});
    if (result.numel()) memcpy(start_of(made), start_of(result), bytes_of(result).size());
    return operands_.emplace_back(made, result, true).real;
  }

  const c10::OperatorHandle& op_;
  const std::string& name_;
  bool synchronizes_;
  bool mixes_cpu_ = false;
  optional<Device> device_;
  CpuAliases aliases_;
  std::vector<Operand> operands_;
};

inline void run_kernel(const c10::OperatorHandle& op, c10::Stack* stack) { Kernel(op).run(*stack); }

inline void run_view(const c10::OperatorHandle& op, c10::Stack* stack) {
  const IValue& self = *(stack->end() - op.schema().arguments().size());
  c10::OptionalDeviceGuard guard(self.toTensor().device());
  op.callBoxedForDispatchKey(DispatchKey::CPU, *stack);
}

// Never destroyed, since that would take its kernels away.
inline torch::Library& library_for(const std::string& space) {
  return *new torch::Library(torch::Library::IMPL, space, DispatchKey::CUDA, __FILE__, __LINE__);
}

inline void register_operators() {
  c10::SetAllocator(c10::kCUDA, &device_allocator);
  library_for("aten")
      .impl("empty.memory_format", empty)
      .impl("empty_strided", empty_strided)
      .impl("copy_", copy_)
      .impl("record_stream", record_stream);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || op->hasKernelForDispatchKey(DispatchKey::CUDA)) continue;
    if (!op->hasKernelForDispatchKey(DispatchKey::CPU) && !kConvolutions.contains(name.name)) continue;
    auto kernel = kViews.contains(name.name) ? torch::CppFunction::makeFromBoxedFunction<run_view>()
                                             : torch::CppFunction::makeFromBoxedFunction<run_kernel>();
    library_for(std::string(*name.getNamespace())).impl(c10::toString(name).c_str(), std::move(kernel));
  }
}

}  // namespace simulated
