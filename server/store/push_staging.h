#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "common/wire/message.h"

namespace shardstep {

/// A fixed job has one more for each host that sums.
inline uint32_t staged_slots(const JobSpec& spec) {
  return is_open(spec) ? spec.world_size : 2 * spec.world_size;
}

/// The pushes of the current round on one shard: the newest for each chunk and slot. Once the
/// decision says which pushes count, it tells when a chunk has them all.
///
/// Chunks are numbered by Chunk::index_in_shard.
class PushStaging {
 public:
  PushStaging(size_t chunks, size_t slots);

  static uint64_t bookkeeping_bytes(size_t chunks, size_t slots) {
    return uint64_t{sizeof(Entry)} * chunks * slots;
  }

  /// Keeps `payload` unless a newer push is there. Returns true if it completes the chunk.
  bool add(uint32_t chunk, uint32_t slot, const msg::Push& push, Bytes payload);

  /// Returns the chunks that already have every push that `decision` names.
  std::vector<uint32_t> decide(const msg::Decision& decision);

  /// Whether a slot has pushed something newer than `decision` names.
  bool outdates(const msg::Decision& decision);
  /// Undoes decide() for a provisional decision.
  void undecide();

  /// A complete chunk's payloads, one for each contribution. Those of a provisional decision stay.
  std::vector<Bytes> take(uint32_t chunk, const msg::Decision& decision);
  /// The payload of a slot that has been delivered. Decisions then pass over that push.
  Bytes take_for_good(uint32_t chunk, const msg::Contribution& contribution);

  /// Of the payloads.
  uint64_t bytes() const { return bytes_; }

  /// A slot whose push the decision names, and that has not arrived.
  std::optional<uint32_t> late_slot() const;

  void clear();

 private:
  /// The attempt in the high half and the revision in the low, so that newer is greater.
  using Version = uint64_t;
  static constexpr Version kTaken = UINT64_MAX;

  struct Entry {
    Version held = 0;
    Version wanted = 0;
    Bytes payload;
  };

  Entry& entry(uint32_t chunk, uint32_t slot) { return entries_[chunk * slots_ + slot]; }
  Bytes replace_payload(Entry& staged, Bytes payload);

  size_t slots_;
  uint64_t bytes_ = 0;
  std::vector<Entry> entries_;
  std::vector<uint32_t> missing_;
};

}  // namespace shardstep
