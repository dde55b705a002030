#pragma once

#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "worker/core/packing/chunk_packer.h"
#include "worker/core/remote/relay_client.h"
#include "worker/core/remote/served_module_adapter.h"

namespace shardstep {

/// A served module's place in one run of a job. It pushes each caller's gradients for that caller's
/// slot, and installs the weights that the shards send.
class RemoteModuleWeightSync {
 public:
  /// Opens the shards. `request` is an Enlist. All else must outlive it.
  RemoteModuleWeightSync(const Head& request, const ServedModuleAdapter::Training& training,
                         const Settings& settings, RelayClient& relay);

  Epoch epoch() const { return epoch_; }
  bool is_over() const;
  /// Whether the weights are those that so many rounds have left, or will never be.
  bool has(uint64_t rounds) const { return installed_ > rounds; }

  /// Returns true if buffers have been written.
  bool on_message(uint64_t server_id, Message& message);
  /// Returns the module's part of the slot's commit.
  msg::Commit push(Operation operation, uint32_t slot, uint64_t round);

 private:
  struct ShardState {
    /// The Done of the fetch, and then one for each round.
    uint64_t answers = 0;
    /// Each with the count of answers before it.
    std::deque<std::pair<uint64_t, IncomingChunk>> chunks;
  };

  bool install(uint64_t answers);
  /// Checked, and in their places in the job's manifest.
  std::vector<TensorView> values();
  void check_unedited(const std::vector<TensorView>& all, const ParameterGroups& groups) const;

  ModelAdapter& model_;
  RelayClient& relay_;
  const JobSpec spec_;
  const Epoch epoch_;
  const uint32_t first_;
  const uint32_t count_;
  const bool imported_;
  const std::shared_ptr<const Placement> placement_;
  uint32_t seat_ = 0;
  int device_;
  std::unique_ptr<ChunkPacker> packer_;
  BytePool copies_;

  std::vector<ShardState> shards_;
  uint64_t installed_ = 0;
  uint32_t revision_ = 0;
  /// By tensor of the job: torch's count of edits, as the last install left it.
  std::map<uint32_t, int64_t> versions_;
};

}  // namespace shardstep
