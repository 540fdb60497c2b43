// Streams and events. Work is really done at once, and only its promised order is tracked.
//
// Each stream numbers its work, and has a vector clock: for every other stream, the last work
// that it is sure to come after. The host has one too. All functions here need the mutex.
#pragma once

#include <algorithm>
#include <array>
#include <random>
#include <string_view>
#include <vector>

#include "state.h"

namespace simulated {

constexpr int kStreamsPerDevice = 16;  // The default one, and a pool that is reused, as in torch.
using Clock = std::array<int64_t, kDevices * kStreamsPerDevice>;

// A moment in a stream, which is what an event records.
struct Moment {
  Clock clock{};
  double time = 0;
};

// One kernel or copy.
struct Work {
  int stream;
  int64_t number;
  bool is_known_to(const Clock& clock) const { return clock[stream] >= number; }
};

// A copy that may read its pinned source at any time until the host has seen it end.
struct Upload {
  Work work;
  std::string_view source;
  size_t digest;
};

inline std::array<Moment, kDevices * kStreamsPerDevice> streams;
inline Clock host_clock;
inline auto& uploads = *new std::vector<Upload>;
inline std::minstd_rand chance;
inline thread_local std::array<int, kDevices> current_stream_ids;

inline int stream_number(int device, int id) { return device * kStreamsPerDevice + id; }
inline int current_stream(int device) { return stream_number(device, current_stream_ids[device]); }
inline size_t digest_of(std::string_view bytes) { return std::hash<std::string_view>()(bytes); }

inline void merge(Clock& into, const Clock& other) {
  for (size_t stream = 0; stream < into.size(); stream++) {
    into[stream] = std::max(into[stream], other[stream]);
  }
}

inline void stream_waits_for(int stream, const Moment& moment) {
  merge(streams[stream].clock, moment.clock);
  streams[stream].time = std::max(streams[stream].time, moment.time);
}

// Whatever is queued now comes after all that the host has seen.
inline Moment& end_of(int stream) {
  use_device(stream / kStreamsPerDevice);
  stream_waits_for(stream, {host_clock, state.now});
  return streams[stream];
}

inline Work launch(int stream, double seconds) {
  Moment& end = end_of(stream);
  state.launches++;
  end.time += seconds;
  return {stream, ++end.clock[stream]};
}

inline void host_waits_for(const Moment& moment) {
  state.now = std::max(state.now, moment.time);
  merge(host_clock, moment.clock);
  std::erase_if(uploads, [](const Upload& upload) {
    if (!upload.work.is_known_to(host_clock)) return false;
    if (digest_of(upload.source) != upload.digest) {
      report("race: the host changed the source of a copy in flight");
    }
    return true;
  });
}

inline bool host_has_seen(const Moment& moment) {
  return std::ranges::equal(moment.clock, host_clock, std::less_equal());
}

inline bool has_passed(const Moment& moment) {
  bool is_due = state.link_bytes_per_second ? moment.time <= state.now : chance() % 3 == 0;
  if (!is_due && !host_has_seen(moment)) return false;
  host_waits_for(moment);
  return true;
}

inline void synchronize_stream(int stream) {
  state.syncs++;
  host_waits_for(end_of(stream));
}

inline void synchronize_device(int device) {
  state.syncs++;
  for (int id = 0; id < kStreamsPerDevice; id++) host_waits_for(end_of(stream_number(device, id)));
}

}  // namespace simulated
