#pragma once

#include <map>
#include <span>
#include <utility>

#include "common/memory/bytes.h"

namespace shardstep {

/// Keeps, for each chunk, what rounding has lost of the pushes that counted. That is added to the
/// next, so that over many steps the servers get the true sum.
class ErrorFeedback {
 public:
  /// Both have the chunk's size.
  struct Errors {
    /// Empty until a push has counted.
    Bytes owed;
    /// To be filled with what is owed if this push counts.
    Bytes lost;
  };

  bool has(uint32_t chunk) const { return chunks_.contains(chunk); }
  /// Gives a chunk its two blocks, of any contents.
  void add(uint32_t chunk, Bytes one, Bytes other) {
    chunks_[chunk].errors = {std::move(one), std::move(other)};
  }

  Errors for_push(uint32_t chunk, uint32_t revision) {
    Entry& entry = chunks_.at(chunk);
    entry.revision = revision;
    return {entry.owes ? entry.errors.owed : Bytes(), entry.errors.lost};
  }

  /// The round is over. `applied` has the revision of each chunk that counted, and is empty if none
  /// did. A push that was replaced, given up or skipped leaves no error behind.
  void end_round(std::span<const uint32_t> applied) {
    for (auto& [chunk, entry] : chunks_) {
      const uint32_t sent = std::exchange(entry.revision, 0);
      if (sent == 0 || chunk >= applied.size() || applied[chunk] != sent) continue;
      std::swap(entry.errors.owed, entry.errors.lost);
      entry.owes = true;
    }
  }

 private:
  struct Entry {
    Errors errors;
    uint32_t revision = 0;
    bool owes = false;
  };

  std::map<uint32_t, Entry> chunks_;
};

}  // namespace shardstep
