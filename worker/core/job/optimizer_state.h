#pragma once

#include <array>
#include <functional>
#include <vector>

#include "common/job/hyperparameters.h"
#include "worker/core/tensor/tensor_view.h"

namespace shardstep {

/// Optimizer state as a front end holds it: for each array, one view per tensor, null where the
/// tensor lacks that array. It is on the host, wherever the model is.
struct OptimizerState {
  explicit OptimizerState(size_t tensors) : steps(tensors) {
    arrays.fill(std::vector<TensorView>(tensors));
  }

  /// Throws UsageError if an array does not fit its tensor.
  StateIndex checked_index(const JobSpec& spec) const;

  std::vector<uint64_t> steps;
  std::array<std::vector<TensorView>, kStateArrays> arrays;
};

/// Makes the host tensor for one array of one tensor's state.
using CreateState = std::function<TensorView(uint32_t tensor, size_t array)>;

struct WorkerState;

/// Reads the servers' optimizer state into new tensors, and returns each tensor's step count.
std::vector<uint64_t> fetch_state(WorkerState& worker, const CreateState& create);
/// The same for one array, which may be kEmaArray.
StateIndex fetch_array(WorkerState& worker, size_t array, const CreateState& create);
/// Takes part in the rounds that make the state of the `source` the servers'.
void send_state(WorkerState& worker, const OptimizerState& state, bool source);

}  // namespace shardstep
