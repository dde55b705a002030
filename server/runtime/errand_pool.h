#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "common/os/posix.h"
#include "server/protocol/errand.h"

namespace shardstep {

/// Runs Errands, and hands them back to a thread that polls fd(). It has a thread for each busy
/// lane, so one job's slow disk work never holds up another's.
class ErrandPool {
 public:
  ErrandPool() = default;
  /// Waits for the errands that have begun, and drops the others.
  ~ErrandPool();

  void submit(Errand errand);
  int fd() const { return doorbell_.fd(); }
  std::vector<Errand> take_done();

 private:
  void work();

  Doorbell doorbell_;
  std::mutex mutex_;
  std::condition_variable wake_;
  /// A lane is here for as long as one of its errands waits or runs.
  std::map<std::string, std::deque<Errand>> lanes_;
  /// The lanes that no thread has taken yet.
  std::deque<std::string> unserved_;
  std::vector<Errand> done_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace shardstep
