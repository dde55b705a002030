#pragma once

#include <functional>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "worker/core/packing/chunk_packer.h"
#include "worker/core/packing/tensor_fingerprint.h"

namespace shardstep {

/// Pushes gradients as backward makes them, and at the step makes sure that what the shards hold
/// is what `.grad` holds.
///
/// A push is provisional: another backward replaces it with a higher revision, and only the
/// revisions in the commit count. So accumulation is right whenever and however often hooks fire.
class GradientPusher {
 public:
  /// `spec` and `packer` must outlive it.
  GradientPusher(const JobSpec& spec, ChunkPacker& packer, ChunkPacker::Send send);

  /// Backward is about to add to `gradient`, which may be null. Returns true if the script has
  /// dropped or zeroed what an earlier backward left there.
  bool before_gradient(uint32_t tensor, const TensorView& gradient);

  /// Backward has just added to a gradient. Unless `hold` is set, this pushes the chunks that it
  /// completes.
  void on_gradient(uint32_t tensor, TensorView gradient, bool hold, int64_t step);

  /// Pushes whatever of `gradients` the shards lack, and describes them in `commit`. Throws
  /// UsageError, and changes nothing, for a gradient that was edited after backward. Returns the
  /// tensors whose gradients the script has dropped, zeroed or set.
  std::vector<uint32_t> complete(std::span<const TensorView> gradients, msg::Commit& commit);

  /// Forgets the gradients, and that they were pushed.
  void forget();

  /// Above that of any push so far in this round.
  uint32_t next_revision() { return ++revision_; }
  void start_round();
  /// The round of the last complete() is over.
  void on_outcome(bool was_applied);

 private:
  struct ChunkState {
    /// Of the last push, or 0 if a gradient has changed since.
    uint32_t revision = 0;
    /// The tensors that backward has reached since the last push.
    uint32_t fresh = 0;
  };

  /// Gradients that are views of one tensor, as torch.cat's are, share a version count, which
  /// backward raises for all of them when it adds to any.
  struct Storage {
    /// As backward last left it.
    int64_t version = 0;
    /// Only backward has raised it since this many hooks had run.
    uint64_t untouched_since = 0;
  };

  void push(uint32_t chunk);
  void replace(uint32_t tensor, TensorView gradient);
  bool is_as_backward_left_it(uint32_t tensor, const TensorView& gradient) const;
  bool is_cleared(const TensorView& gradient) const;

  const JobSpec& spec_;
  ChunkPacker& packer_;
  ChunkPacker::Send send_;
  uint32_t revision_ = 0;
  std::vector<ChunkState> chunks_;
  /// The revisions of the last commit, if they may be applied and the packer may have to know.
  std::vector<uint32_t> committed_;
  // Per tensor. Holding a gradient also keeps a later one from taking its address.
  std::vector<TensorView> gradients_;
  std::vector<std::optional<TensorFingerprint>> fingerprints_;
  /// The value of `hooks_` when each was stamped.
  std::vector<uint64_t> stamped_at_;
  std::vector<bool> fresh_;
  /// Whether it was edited between two backward passes.
  std::vector<bool> edited_;
  uint64_t hooks_ = 0;
  std::unordered_map<const void*, Storage> storages_;
};

}  // namespace shardstep
