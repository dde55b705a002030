#pragma once

#include <functional>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "storage/checkpoint/catalog.h"
#include "storage/checkpoint/part.h"

namespace shardstep {

/// The copies of one shard's part, read as one: where a copy fails, the next takes over. A call
/// throws only if all fail, and then a DamageError only if all are damaged. A stream must not
/// outlive it.
class RedundantPart {
 public:
  using Copy = StoredCheckpoint::Part;
  using Warn = std::function<void(const std::string&)>;

  /// `check` gets the header of each copy that opens. `warn` may be null, and hears once of each
  /// copy that another has stood in for.
  RedundantPart(const CheckpointName& name, std::vector<Copy> copies,
                const std::function<void(const Copy&, const PartHeader&)>& check, Warn warn);
  RedundantPart(const RedundantPart&) = delete;
  RedundantPart& operator=(const RedundantPart&) = delete;

  // These are as in PartReader.
  const Section* section(uint32_t tensor, int array) const { return open_->section(tensor, array); }
  Stream<Run> runs(uint32_t tensor, int array) const;
  Stream<StoredRows> rows(uint32_t tensor) const;
  std::string state_value(size_t index) const;

 private:
  std::shared_ptr<const PartReader> reader_of(size_t copy) const;
  /// Calls `read` until it returns, and moves `copy` on after each failure.
  template <typename Read>
  auto with_fallback(size_t& copy, Read read) const;
  template <typename Piece>
  Stream<Piece> stream(std::function<Stream<Piece>(const PartReader&)> open) const;

  CheckpointName name_;
  std::vector<Copy> copies_;
  Warn warn_;
  /// Of the first of `copies_`. The others take a file descriptor only while they stand in.
  std::shared_ptr<const PartReader> open_;
  mutable std::set<std::filesystem::path> reported_;
};

}  // namespace shardstep
