#pragma once

#include <string>

#include "server/coordinator/coordinator_context.h"

namespace shardstep {

/// How a running job's workers take their turns. It reports trouble through
/// CoordinatorContext::fail().
class Rounds {
 public:
  virtual ~Rounds() = default;

  /// These throw ProtocolError if the sender is at fault.
  virtual void on_worker_message(uint32_t worker, Message& message) = 0;
  virtual void on_shard_message(uint32_t shard, Message& message) = 0;
  /// `what` completes "the worker ...".
  virtual void on_worker_lost(uint32_t worker, const std::string& what) = 0;
  /// Does whatever has become possible. It is called after every event.
  virtual void advance() = 0;

  /// Whether the workers are done with the job, and wait to hear that it is durable.
  virtual bool closed() const = 0;
  virtual std::string waiting_for() const = 0;
  virtual Staleness staleness() const { return {}; }
};

}  // namespace shardstep
