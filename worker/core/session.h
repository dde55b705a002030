#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "worker/core/connection.h"
#include "worker/core/settings.h"

namespace shardstep {

/// The training thread's blocking view of a Connection. Once a call has thrown, the job is over
/// and every later call throws the same error. Not thread-safe.
class Session {
 public:
  using OnChunk = std::function<void(const IncomingChunk&)>;

  /// What a wait needs from the program.
  struct Hooks {
    /// Called now and then, and may throw.
    std::function<void()> check_interrupt;
    /// This worker's report, with nothing withheld.
    std::function<msg::Report()> full_report;
  };

  /// Returns when the job has started.
  Session(const Settings& settings, msg::Attach request, std::shared_ptr<const Placement> placement,
          Hooks hooks);
  ~Session();

  const msg::Started& start() const { return start_; }

  /// Any thread may call this one.
  void push(OutgoingChunk chunk);
  /// Takes part in one round.
  msg::Done commit(msg::Commit commit, std::vector<OutgoingChunk> buffers, const OnChunk& on_chunk);
  msg::Done fetch(const msg::Fetch& request, const OnChunk& on_chunk);
  /// Returns once the step is durable. If that fails it throws DataError, and the job goes on.
  void checkpoint();

  /// Leaves, and tells the others that this rank `did` something, unless the job is over already.
  void abandon(const std::string& did) noexcept;

  bool is_over() const { return ended_by_.has_value(); }
  /// Throws if the job is over.
  void check_open() const;

 private:
  template <typename Event>
  Event await(const OnChunk& on_chunk);
  void end(const Error& error);

  std::string who_;
  Hooks hooks_;
  std::unique_ptr<Connection> connection_;
  std::optional<Error> ended_by_;
  msg::Started start_;
};

}  // namespace shardstep
