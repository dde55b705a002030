#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>

#include "common/job/manifest.h"

namespace shardstep::sim {

/// Each is planted where the messages or the disk can make a sound server act as one with that bug.
enum class Bug {
  kNone,
  /// Messages of an earlier epoch are given the present one.
  kNoEpochCheck,
  /// A worker that comes back is a stranger to the shards, so a push that it sends again is new.
  kNoDuplicateCheck,
  /// No decision tells the shards to keep the restore point.
  kEarlyRetirement,
  /// Syncs do nothing.
  kReplyBeforeSync,
  /// A read that fails looks like damage.
  kReadErrorIsDamage,
  /// In a job of local steps, a push for a round that is over takes the place of a fresh one.
  kLatePushIsFresh,
  /// A server does not say of which run and checkpoint its copies are, so old ones pass for new.
  kNoFencing,
  /// A server that cannot be reached passes for one that has voted, and has nothing.
  kNoMajority,
  /// A primary takes its sending of a round for the backup's answer.
  kAnswerBeforeBackup,
};

constexpr std::chrono::seconds kTimeout(2);

/// What one simulation trains, and how hard it is made.
struct Plan {
  uint64_t seed = 0;
  Bug bug = Bug::kNone;
  /// Prints what happens.
  bool verbose = false;

  Mode mode = Mode::Sync;
  uint32_t servers = 1;
  uint32_t workers = 1;
  /// A power of two, so that an average is exact.
  uint32_t slots = 1;
  /// Each is a chunk.
  uint32_t tensors = 1;
  int64_t steps = 1;
  int64_t checkpoint_every = 0;
  std::optional<int> max_staleness;
  // For Mode::Local.
  int local_steps = 1;
  int fragments = 1;
  int delay = 0;
  const char* wire = "fp32";
  bool has_table = false;
  bool clips = false;
  bool steps_on_workers = false;
  /// The script loops over slots(), with metrics, validation and after_step.
  bool has_hooks = false;
  bool has_ema = false;
  /// Its workers say that they load batches ahead.
  bool loads_ahead = false;
  /// With more than one, the hosts sum.
  uint32_t ranks_per_host = 1;
  uint32_t replicas = 1;
  /// Only servers fail, one at a time and each once the job has recovered from the last. Then no
  /// script may fail, and no finished step may be lost.
  bool is_survivable = false;
  /// Every server has every shard, and so could go on alone. The first fault is a long partition.
  bool is_split = false;
  uint32_t faults = 0;
  /// How many times at most each server's disk fails some reads in a row.
  uint32_t read_faults = 0;
};

/// A promise has been broken.
struct Violation : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace shardstep::sim
