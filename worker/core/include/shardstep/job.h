#pragma once

#include <cstdint>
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

  /// Steps done so far, skipped ones included.
  virtual int64_t step() const = 0;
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
};

}  // namespace shardstep
