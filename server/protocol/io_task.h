#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "shardstep/error.h"

namespace shardstep {

/// Work that may wait for a disk, which a state machine hands to its shell. The I/O tasks of one
/// lane run one at a time, in order.
struct IoTask {
  using Outcome = std::optional<Error>;

  std::string lane;
  /// Runs on any thread, so it owns all that it touches.
  std::function<void()> work;
  /// Runs on the state machine's thread with what `work` threw, unless `owner` is gone.
  std::function<void(const Outcome&)> then;
  std::weak_ptr<const void> owner;
  Outcome failure;

  void run() noexcept {
    try {
      work();
    } catch (const Error& error) {
      failure = error;
    } catch (const std::bad_alloc&) {
      failure = UnavailableError("the server ran out of memory.");
    } catch (const std::exception& error) {
      failure = Error(ExitCode::kInternal, error.what());
    }
    work = nullptr;
  }
};

}  // namespace shardstep
