#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardstep/options.h"
#include "worker/core/model/model_adapter.h"
#include "worker/core/remote/call_message.h"

namespace shardstep {

/// What a front end gives the core to host: a module or a function. The core calls it only on the
/// thread that called serve(). An Error that it throws goes to the caller; anything else ends
/// serve().
///
/// Each caller has gradients and buffers of its own, as each rank does under DDP.
class ServedModuleAdapter {
 public:
  /// Keeps what a backward pass needs.
  using Graph = std::shared_ptr<void>;

  struct Training {
    ModelAdapter& model;
    /// With the buffers last.
    std::vector<TensorSpec> tensors;
    OptimizerKind optimizer;
  };

  virtual ~ServedModuleAdapter() = default;

  /// Nothing without an optimizer.
  virtual std::optional<Training> training() = 0;
  /// A step has been taken, so a scheduler takes one too.
  virtual void advance_schedule() = 0;

  /// Puts the present gradients and buffers aside for `from`, if there is one, and puts those of
  /// `to` in the module. One that has none gets no gradients, and a copy of the present buffers.
  virtual void switch_caller(std::optional<uint64_t> from, uint64_t to) = 0;
  virtual void forget_caller(uint64_t caller) = 0;
  /// Makes the buffers that are put aside copies of the present ones.
  virtual void share_buffers() = 0;

  virtual std::pair<Value, Graph> forward(Value arguments, bool training, bool with_graph) = 0;
  virtual Value backward(const Graph& graph, Value gradients, bool keep_graph, bool accumulate) = 0;
  virtual Value gradients() = 0;
  virtual void zero_gradients(bool set_to_none) = 0;

  /// Called now and then. It may throw.
  virtual void check_interrupt() {}
};

/// Returns once `callers` or more have come, and all have left. Each may have `max_graphs` graphs
/// kept. Throws PeerLostError if one was lost, or left a job that had not closed.
void serve(const std::string& name, ServedModuleAdapter& hosted, const Options& options,
           int64_t callers, int64_t max_graphs);

// What both front ends refuse, in the same words.
UsageError cannot_travel(const std::string& what);
UsageError graph_spans_calls();
UsageError no_second_derivative(const std::string& module);
UsageError optimizer_has_state(const std::string& module);

}  // namespace shardstep
