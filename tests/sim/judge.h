#pragma once

#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "server/node/node.h"
#include "tests/sim/disk.h"
#include "tests/sim/plan.h"

namespace shardstep::sim {

/// Whether a message tells of a checkpoint that a full disk or a failed read has stopped.
inline bool tells_of_failed_save(const std::string& text) {
  return text.find("No space left") != std::string::npos ||
         (text.find("failed on server") != std::string::npos &&
          (text.find("cannot read") != std::string::npos ||
           text.find("cannot list") != std::string::npos));
}

/// Knows what the weights must be. Training is SGD on whole numbers, so sums are exact.
///
/// In a synchronous job every element has one value, and a slot's gradient depends on it. So a
/// gradient that is lost, doubled or computed from other weights shows in every later step.
/// In an asynchronous job push number n adds 1 to element n of every tensor.
/// In a job of local steps every worker moves a weight from the global w to 2w + 1. So after k
/// rounds it is 2^k - 1, whoever took part, unless a push was from other weights or counted
/// wrongly.
class Judge {
 public:
  static constexpr size_t kElements = 1024;

  explicit Judge(const Plan& plan);

  /// What a slot adds, having read `weight`.
  static float increment(int64_t step, int slot, float weight);
  /// After how many rounds a job of local steps has this weight, if it is near to such a one.
  static std::optional<int64_t> rounds_for(float weight);
  /// The number of a new asynchronous push.
  size_t next_push();

  // Each of these does nothing if all is well. The first violation is kept.
  void check_read(int64_t step, std::span<const float> weights, const char* what);
  void check_shards(const Node& node);
  /// A shard has said that it has applied the push.
  void check_applied(const Node& node, Epoch epoch, uint32_t shard, size_t push);
  /// No file of the simulation is ever damaged, so the last durable step must stay on every disk.
  void check_disk(const Disk& disk, uint32_t server);
  /// A checkpoint has just become durable, and these are all servers' files.
  void check_copies(const std::multiset<std::string>& files);
  /// A script has had the weights of that step.
  void on_step_seen(int64_t step) { seen_step_ = std::max(seen_step_, step); }
  /// Sees that a run does not go on once a later one has begun.
  void on_server_message(const Message& message);
  /// Whether the job is running on all its servers, and has all its copies.
  bool is_whole() const { return is_whole_; }
  void on_server_fault() { is_whole_ = has_all_servers_ = false; }
  /// Returns false if the note is of a run that a later one has replaced.
  bool on_server_note(uint32_t server, const Effects::Note& note);
  void require(bool condition, const std::string& complaint);

  /// These pushes are in a checkpoint that a worker has been told is durable.
  void set_durable(const std::vector<size_t>& pushes) {
    durable_pushes_.insert(pushes.begin(), pushes.end());
  }
  const std::set<size_t>& durable_pushes() const { return durable_pushes_; }
  void check_has(const std::set<size_t>& pushes, std::span<const float> weights);

  /// Whether a checkpoint has failed before there was any, so that a rollback may find none.
  bool may_have_no_checkpoint() const { return failed_first_save_; }
  /// The servers will not train over parts that were never marked, and ask an operator to decide.
  /// That is right only if no checkpoint has ever been durable.
  void on_unmarked_parts() {
    // With replicas a job also gets past a first checkpoint that a lost server has cut short.
    require((failed_first_save_ || plan_.replicas > 1) && durable_step_ < 0,
            "a durable checkpoint has lost its marks");
    needs_operator_ = true;
  }
  bool needs_operator() const { return needs_operator_; }
  const std::string& violation() const { return violation_; }

 private:
  bool is_sound(int64_t step, std::span<const float> weights) const;

  const Plan& plan_;
  /// By step.
  std::vector<float> expected_;
  size_t pushes_ = 0;
  std::set<size_t> durable_pushes_;
  int64_t durable_step_ = -1;
  int64_t seen_step_ = 0;
  bool has_all_servers_ = false;
  bool is_whole_ = false;
  std::map<Epoch, uint64_t> terms_;
  /// By term.
  std::map<uint64_t, Epoch> started_;
  /// The rounds that each run has ended after a later one started.
  std::map<Epoch, std::set<uint64_t>> late_rounds_;
  /// The term that each server has last coordinated, and the newest whose run has begun.
  std::map<uint32_t, int64_t> coordinated_;
  int64_t begun_term_ = 0;
  /// The checkpoints that each term has finished after a later one began.
  std::map<int64_t, int> late_checkpoints_;
  bool failed_first_save_ = false;
  bool needs_operator_ = false;
  /// The blocks last found sound. Holding them keeps their addresses from being used again.
  std::map<std::pair<Epoch, uint32_t>, std::pair<Bytes, uint64_t>> checked_;
  std::string violation_;
};

}  // namespace shardstep::sim
