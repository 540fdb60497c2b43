// Device memory: a capacity, and for each block the accesses that may still be running.
#pragma once

#include <c10/core/Allocator.h>

#include <cstring>
#include <unordered_map>

#include "streams.h"

namespace simulated {

struct Access {
  std::string_view bytes;
  Work work;
  bool writes;
};

struct Block {
  size_t size;
  int stream;                    // Once freed, it can be reused on this stream at once...
  uint32_t recorded_streams = 0; // ...except that `record_stream` makes it wait for these.
  std::vector<Access> accesses;
};

inline auto& blocks = *new std::unordered_map<void*, Block>;

inline bool overlap(std::string_view a, std::string_view b) {
  return a.begin() < b.end() && b.begin() < a.end();
}

inline bool contains(std::string_view outer, std::string_view inner) {
  return outer.begin() <= inner.begin() && inner.end() <= outer.end();
}

// Needs the mutex.
inline void note_access(void* address, const Access& access, const std::string& name) {
  auto block = blocks.find(address);
  if (block == blocks.end() || access.bytes.empty()) return;
  const Clock& clock = streams[access.work.stream].clock;
  std::erase_if(block->second.accesses, [&](const Access& earlier) {
    if (earlier.work.is_known_to(host_clock)) return true;
    bool is_ordered = earlier.work.is_known_to(clock);
    bool conflicts = overlap(access.bytes, earlier.bytes) && (access.writes || earlier.writes);
    if (conflicts && !is_ordered) report("race: " + name + " does not wait for another stream");
    // Whatever would conflict with the earlier access now conflicts with this one.
    return is_ordered && contains(access.bytes, earlier.bytes) && (access.writes || !earlier.writes);
  });
  block->second.accesses.push_back(access);
}

struct DeviceAllocator : c10::Allocator {
  static constexpr size_t kGranule = 512, kMostPoisoned = 4 << 20;

  c10::DataPtr allocate(size_t size) override {
    c10::Device device(c10::kCUDA, current_device);
    if (!size) return {nullptr, device};
    size = (size + kGranule - 1) / kGranule * kGranule;
    Lock lock(mutex);
    TORCH_CHECK_WITH(OutOfMemoryError, state.allocated + int64_t(size) <= state.capacity,
                     "CUDA out of memory. Tried to allocate ", size, " bytes, with ",
                     state.allocated, " of ", state.capacity, " in use.");
    state.allocated += size;
    state.peak = std::max(state.peak, state.allocated);
    state.largest_allocation = std::max<int64_t>(state.largest_allocation, size);

    char* address = static_cast<char*>(aligned_alloc(kGranule, size));
    memset(address, 0xFF, std::min(size, kMostPoisoned));  // NaN in every float type.
    // torch hands out memory that kernels of its last owner, still queued, may write to.
    int stream = current_stream(current_device);
    Work last_owner{stream, ++end_of(stream).clock[stream]};
    blocks[address] = {size, stream, 0, {{{address, size}, last_owner, true}}};
    return {address, address, release, device};
  }

  static void release(void* address) {
    Lock lock(mutex);
    const Block& block = blocks.at(address);
    for (const auto& [bytes, work, writes] : block.accesses) {
      bool is_safe = work.is_known_to(host_clock) || work.is_known_to(streams[block.stream].clock);
      if (!is_safe && !(block.recorded_streams >> work.stream & 1)) {
        report("race: device memory was freed while another stream used it");
        break;
      }
    }
    state.allocated -= block.size;
    blocks.erase(address);
    free(address);
  }

  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};

inline DeviceAllocator device_allocator;

}  // namespace simulated
