// The two interfaces through which torch finds a CUDA runtime.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "host_memory.h"

namespace simulated {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

inline int index_of(Device device) { return device.has_index() ? device.index() : current_device; }

struct Guard : c10::impl::DeviceGuardImplInterface {
  static Stream stream_on(Device device, int id) {
    return Stream(Stream::UNSAFE, Device(c10::kCUDA, index_of(device)), id);
  }
  static int number_of(const Stream& stream) {
    return stream_number(stream.device_index(), stream.id());
  }
  static const Moment& moment_of(void* event) { return *static_cast<Moment*>(event); }

  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return Device(c10::kCUDA, current_device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    current_device = index_of(device);
  }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < kDevices, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getDefaultStream(Device device) const override { return stream_on(device, 0); }
  Stream getStream(Device device) const override {
    return stream_on(device, current_stream_ids[index_of(device)]);
  }
  Stream getNewStream(Device device, int) const override {
    static int made = 0;
    Lock lock(mutex);
    use_device(index_of(device));
    return stream_on(device, 1 + made++ % (kStreamsPerDevice - 1));
  }
  Stream exchangeStream(Stream stream) const override {
    Stream before = getStream(stream.device());
    current_stream_ids[stream.device_index()] = stream.id();
    return before;
  }
  void synchronizeStream(const Stream& stream) const override {
    Lock lock(mutex);
    synchronize_stream(number_of(stream));
  }
  void synchronizeDevice(DeviceIndex device) const override {
    Lock lock(mutex);
    synchronize_device(device);
  }

  // Autograd calls it for a gradient that passes from one stream to another.
  void recordDataPtrOnStream(const c10::DataPtr& memory, const Stream& stream) const override {
    Lock lock(mutex);
    auto block = blocks.find(memory.get());
    if (block != blocks.end()) block->second.recorded_streams |= 1u << number_of(stream);
  }

  // An event that was never recorded is null, and counts as passed.
  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    Lock lock(mutex);
    delete static_cast<Moment*>(*event);
    *event = new Moment(end_of(number_of(stream)));
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Moment*>(event);
  }
  void block(void* event, const Stream& stream) const override {
    Lock lock(mutex);
    if (event) stream_waits_for(number_of(stream), moment_of(event));
  }
  bool queryEvent(void* event) const override {
    Lock lock(mutex);
    return !event || has_passed(moment_of(event));
  }
  void synchronizeEvent(void* event) const override {
    Lock lock(mutex);
    if (event) host_waits_for(moment_of(event));
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    Lock lock(mutex);
    TORCH_CHECK(host_has_seen(moment_of(end)), "CUDA error: device not ready");
    return 1000 * (moment_of(end).time - moment_of(start).time);
  }
};

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

}  // namespace simulated

namespace at {

struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return simulated::kDevices; }
  int getNumGPUs() const override { return simulated::kDevices; }
  Allocator* getPinnedMemoryAllocator() const override { return &simulated::pinned_allocator; }
  bool isPinnedPtr(const void* address) const override {
    auto pinning = simulated::pinning_of({static_cast<const char*>(address), 1});
    return pinning == simulated::Pinning::kWhole;
  }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
