// Pinned host memory: what is registered with CUDA, and what torch's own allocator gives.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <map>

#include "device_memory.h"

namespace simulated {

enum Status { kSuccess = 0, kRefused = 2, kAlreadyRegistered = 712, kNotRegistered = 713 };
enum class Pinning { kNone, kWhole, kPart };

inline auto& pinned_ranges = *new std::map<const char*, size_t>;
// A failed call leaves its error behind, and the thread's next kernel reports it.
inline thread_local Status pending_error = kSuccess;

inline Pinning pinning_of(std::string_view bytes) {
  Lock lock(mutex);
  auto after = pinned_ranges.lower_bound(bytes.end());
  if (after == pinned_ranges.begin()) return Pinning::kNone;
  auto [start, size] = *--after;
  if (contains({start, size}, bytes)) return Pinning::kWhole;
  return overlap({start, size}, bytes) ? Pinning::kPart : Pinning::kNone;
}

// The driver holds on to the pages that it pinned, so it would copy from the old ones.
inline bool has_lost_pages(const char* start, size_t size) {
  std::vector<unsigned char> resident((size + getpagesize() - 1) / getpagesize());
  if (mincore(const_cast<char*>(start), size, resident.data())) return true;
  return std::ranges::any_of(resident, [](unsigned char flags) { return !(flags & 1); });
}

inline bool forget_uploads_from(std::string_view bytes) {
  return std::erase_if(uploads, [&](const Upload& each) { return overlap(each.source, bytes); });
}

inline Status register_range(char* start, size_t size) {
  Lock lock(mutex);
  use_device(current_device);
  if (pinning_of({start, size}) != Pinning::kNone) return pending_error = kAlreadyRegistered;
  if (state.registered + int64_t(size) > state.pinnable) return pending_error = kRefused;
  for (size_t at = 0; at < size; at += getpagesize()) {
    __atomic_fetch_or(start + at, 0, __ATOMIC_RELAXED);  // Pinning makes each page real.
  }
  pinned_ranges[start] = size;
  state.registered += size;
  return kSuccess;
}

inline Status unregister_range(const char* start) {
  Lock lock(mutex);
  use_device(current_device);
  auto range = pinned_ranges.find(start);
  if (range == pinned_ranges.end()) return pending_error = kNotRegistered;
  size_t size = range->second;
  if (has_lost_pages(start, size)) report("stale pinning: registered memory lost its pages");
  if (forget_uploads_from({start, size})) report("race: memory was unpinned under a copy");
  pinned_ranges.erase(range);
  state.registered -= size;
  return kSuccess;
}

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    if (!size) return {nullptr, c10::Device(c10::kCPU)};
    Lock lock(mutex);
    use_device(current_device);
    char* start = static_cast<char*>(aligned_alloc(64, (size + 63) / 64 * 64));
    pinned_ranges[start] = size;
    return {start, start, release, c10::Device(c10::kCPU)};
  }

  static void release(void* address) {
    Lock lock(mutex);
    auto range = pinned_ranges.find(static_cast<char*>(address));
    forget_uploads_from({range->first, range->second});  // torch delays reuse until they end.
    pinned_ranges.erase(range);
    free(address);
  }

  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};

inline PinnedAllocator pinned_allocator;

}  // namespace simulated
