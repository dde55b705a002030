#pragma once

#include <atomic>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "worker/core/packing/tensor_fingerprint.h"
#include "worker/core/settings/settings.h"

namespace shardstep {

struct LastModel {
  /// Its digest when it was wrapped, if the script named the job.
  std::string as_built;
  std::vector<TensorFingerprint> as_left;
};

/// One WorkerCore's entry in the list of those that are open in this process, and its view of the
/// others. A script with two optimizers has two. Thread-safe.
class OpenWorkerRegistration {
 public:
  /// Throws UsageError if this process already has this rank of this job. The arguments must
  /// outlive it.
  OpenWorkerRegistration(const Settings& settings, const std::atomic<int64_t>& steps);
  OpenWorkerRegistration(const OpenWorkerRegistration&) = delete;
  OpenWorkerRegistration& operator=(const OpenWorkerRegistration&) = delete;
  ~OpenWorkerRegistration() { leave(); }

  void leave();

  /// The addresses of the parameters that this WorkerCore trains.
  void set_trained(std::set<const void*> parameters);
  bool another_trains(const void* parameter) const;
  /// Offers to average the gradients of these parameters, which this WorkerCore does not train.
  void set_offered(std::set<const void*> parameters);
  /// Whether it is this one's to do: no other trains it, and no older one has offered.
  bool is_to_average(const void* parameter) const;
  /// Rises whenever the answer to that may have changed.
  static uint64_t generation();

  /// The other optimizers of the same run, as Options::name makes: each one's job and step.
  std::vector<std::pair<std::string, int64_t>> siblings() const;

  /// What the model looked like when this process was last done with this rank of this job.
  /// Nothing if it has not had the job, or if that run failed.
  std::optional<LastModel> last_model() const;
  void set_last_model(std::optional<LastModel> model) const;

 private:
  std::string place() const;
  template <typename Test>
  bool any_other(Test test) const;

  const Settings& settings_;
  const std::atomic<int64_t>& steps_;
  /// The generation in which it was entered.
  uint64_t born_ = 0;
  std::set<const void*> trained_;
  std::set<const void*> offered_;
};

}  // namespace shardstep
