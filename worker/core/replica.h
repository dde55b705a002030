#pragma once

#include <sys/types.h>

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "shardstep/job.h"
#include "worker/core/call_mutex.h"
#include "worker/core/gradient_pusher.h"
#include "worker/core/model.h"
#include "worker/core/optimizer_state.h"
#include "worker/core/script_state.h"
#include "worker/core/session.h"
#include "worker/core/weight_guard.h"

namespace shardstep {

/// Keeps one worker's model the same as the job's. Everything that the C++ and Python front ends
/// have in common is here, and docs/from-ddp.md describes the behaviour.
///
/// Thread-safe, since autograd may call on_gradient() from threads of its own.
class Replica final : public Job {
 public:
  /// Returns once the job has started and `model` holds rank 0's values, or a checkpoint's.
  /// `tensors` marks frozen parameters as Frozen. `model` must outlive the Replica.
  Replica(const Options& options, std::vector<TensorSpec> tensors, OptimizerKind optimizer,
          Model& model);
  ~Replica() override;

  const std::string& name() const override { return spec_.name; }
  int rank() const override { return static_cast<int>(settings_.rank); }
  int world_size() const override { return static_cast<int>(settings_.world_size); }
  int64_t step() const override { return steps_; }
  bool resumed() const override { return resumed_; }
  bool skipped() const override { return skipped_; }
  std::optional<double> grad_norm() const override;
  std::string digest() override;
  void join() override;
  void push_weights() override;
  void checkpoint() override;
  void register_state(const std::string& name, ScriptState::Save save,
                      ScriptState::Load load) override;

  // From autograd's hooks, before and after it adds to a gradient. They never wait for the network.
  void before_gradient(uint32_t tensor, const TensorView& gradient);
  void on_gradient(uint32_t tensor, TensorView gradient);
  /// While set, gradients stay here until the step. Returns the previous setting.
  bool hold_gradients(bool hold) { return holding_.exchange(hold); }
  /// The gradients are about to be zeroed.
  void forget_gradients();

  // These two ask for something to be done to the averaged gradient of the next step.
  void clip(double max_norm);
  void unscale(double loss_scale);

  /// `samples` is the number of items that the loss is a sum over, if it is one.
  void take_step(std::optional<int64_t> samples);
  void average_gradients(std::optional<int64_t> samples);

  /// Reads the servers' optimizer state as fetch_state() does. One rank alone may call it.
  std::vector<uint64_t> read_state(const CreateState& create);
  /// Makes rank 0's `state` the servers'. Every rank calls it.
  void write_state(const OptimizerState& state);

  /// Joins, and ends the job when every rank has. Calling it again does nothing.
  void close();
  /// Leaves without joining: see Session::abandon().
  void abandon(const std::string& did) noexcept;

 private:
  /// What the script has asked for since the gradients were last zeroed or applied.
  struct Requests {
    std::optional<double> max_norm;
    std::optional<double> loss_scale;
    bool averaged = false;
    bool backward_came_after = false;
    /// A tensor whose average was not finite, whatever the script has made of it since, or -1.
    int32_t overflowed = -1;
  };

  /// Takes the lock, or throws in a forked child.
  std::unique_lock<CallMutex> lock_in_parent();
  /// The same, and throws if the job is over.
  std::unique_lock<CallMutex> enter();
  bool is_forked() const;

  void start();
  /// Installs the servers' weights, but for transient buffers if they are `imported`.
  void pull_weights(bool imported);
  std::vector<TensorView> checked_values();
  Groups checked_groups();
  msg::Commit new_commit(Operation operation) const;
  msg::Commit commit_gradients(Operation operation, std::span<const TensorView> gradients,
                               std::optional<int64_t> samples);
  /// Sends the chunks that have any of `tensors`, and enters them in `commit`.
  void pack_all(Packer& packer, std::span<const TensorView> tensors, msg::Commit& commit,
                const Packer::Send& send);
  msg::Done run_round(msg::Commit commit, std::vector<OutgoingChunk> buffers,
                      const Session::OnChunk& on_chunk);
  /// Runs a round whose results go into `values`.
  msg::Done update_values(msg::Commit commit, std::vector<OutgoingChunk> buffers,
                          std::span<const TensorView> values);
  void record_step(const msg::Done& done, bool overflow_is_expected);

  void follow_others(Operation until, std::span<const TensorView> values);

  const pid_t process_;
  const Settings settings_;
  Neighbours neighbours_;
  Model& model_;
  JobSpec spec_;
  /// As TensorView::device, for all of the model.
  const int device_;
  const std::shared_ptr<const Placement> placement_;

  CallMutex mutex_;
  /// Outlives `packer_`, whose thread sends through it.
  std::unique_ptr<Session> session_;
  const Packer::Send send_;
  std::unique_ptr<Packer> packer_;
  HostPacker state_packer_;
  GradientPusher pusher_;
  Requests requests_;
  WeightGuard guard_;
  ScriptState script_;
  bool resumed_ = false;
  uint64_t unexpected_skips_ = 0;

  std::atomic<bool> holding_ = false;
  std::atomic<bool> closed_ = false;
  std::atomic<int64_t> steps_ = 0;
  std::atomic<bool> skipped_ = false;
  /// Negative if the last step did not clip.
  std::atomic<double> grad_norm_ = -1;
};

}  // namespace shardstep
