#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace shardstep {

/// One worker's view of the job that it trains in. It belongs to a DistributedOptimizer.
class Job {
 public:
  virtual ~Job() = default;

  virtual const std::string& name() const = 0;
  virtual int rank() const = 0;
  virtual int world_size() const = 0;

  /// Steps done so far, restored and skipped ones included.
  virtual int64_t step() const = 0;
  /// Whether this run began from a checkpoint of an earlier one.
  virtual bool resumed() const = 0;
  /// Whether the last step changed no parameter, because a gradient on some rank was not finite.
  virtual bool skipped() const = 0;
  /// The norm of the last step's averaged gradient before clipping, if that step clipped.
  virtual std::optional<double> grad_norm() const = 0;

  /// A hash of this worker's parameters and buffers, to compare across workers.
  virtual std::string digest() = 0;

  /// Says that this worker is out of data. It adds nothing to the others' steps, which still
  /// divide by the world size, and returns with the latest weights once every worker has joined.
  virtual void join() = 0;

  /// Makes rank 0's parameters and buffers everybody's. Every rank calls it, between steps.
  virtual void push_weights() = 0;

  /// Returns once this step is durable on every server, or throws DataError. One rank alone may
  /// call it. With registered state it then waits for the others' next call.
  virtual void checkpoint() = 0;

  /// Keeps what `save` returns in each checkpoint, for this rank. If the job was resumed, `load`
  /// gets it back before this returns. `save` is called inside the optimizer's calls, so the state
  /// that goes with a step is that at the next step(), checkpoint() or close().
  virtual void register_state(const std::string& name, std::function<std::string()> save,
                              std::function<void(const std::string&)> load) = 0;
  /// For an object with `std::string state_dict()` and `load_state_dict(const std::string&)`. It
  /// must live until close().
  template <typename Object>
  void register_state(const std::string& name, Object& object) {
    register_state(
        name, [&object] { return object.state_dict(); },
        [&object](const std::string& state) { object.load_state_dict(state); });
  }
};

}  // namespace shardstep
