#pragma once

#include <set>
#include <string>

#include "worker/core/settings.h"

namespace shardstep {

/// One Replica's entry in the list of those that are open in this process, and its view of the
/// others. A script with two optimizers has two. Thread-safe.
class Neighbours {
 public:
  /// Throws UsageError if this process already has this rank of this job.
  explicit Neighbours(const Settings& settings);
  Neighbours(const Neighbours&) = delete;
  Neighbours& operator=(const Neighbours&) = delete;
  ~Neighbours() { leave(); }

  void leave();

  /// The addresses of the parameters that this Replica trains.
  void set_trained(std::set<const void*> parameters);
  bool another_trains(const void* parameter) const;
  /// Whether there is another optimizer of the same run, as Options::name makes.
  bool has_sibling() const;

 private:
  template <typename Test>
  bool any_other(Test test) const;

  const Settings& settings_;
  std::set<const void*> trained_;
};

}  // namespace shardstep
