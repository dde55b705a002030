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
#include "worker/core/job/optimizer_state.h"
#include "worker/core/job/zero_grad_tracker.h"
#include "worker/core/modes/pending_step.h"
#include "worker/core/modes/step_loop.h"
#include "worker/core/modes/step_mode.h"

namespace shardstep {

class LocalStepMode;
class ReplicatedStepMode;

/// Whether the optimizer is to run on the workers. If the servers lack it, `unknown_optimizer` is
/// its class. Throws UsageError if it can run nowhere.
bool choose_workers(const Options& options, const std::string& unknown_optimizer);

/// Keeps one worker's model the same as the job's. Everything that the C++ and Python front ends
/// have in common is behind it, and docs/reference/differences-from-ddp.md describes the behaviour.
///
/// Thread-safe, since autograd may call on_gradient() from threads of its own.
class WorkerCore final : public Job {
 public:
  /// Returns once the job has started and `model` holds its values. If the job is_new(), the caller
  /// goes on with write_state(). `tensors` marks frozen parameters as Frozen. `model` must outlive
  /// the WorkerCore.
  WorkerCore(const Options& options, std::vector<TensorSpec> tensors, OptimizerKind optimizer,
             ModelAdapter& model, Network& network = zmq_network());
  ~WorkerCore() override;

  /// Whether the job still needs its first optimizer state from this worker.
  bool is_new() const { return is_new_; }
  bool is_elastic() const { return worker_.spec.mode == Mode::Elastic; }
  /// Whether the script is in after_step or in a validation.
  bool is_in_hook() const { return loop_ != nullptr && task() != LoopTask::kGradient; }
  bool is_local() const { return local_ != nullptr; }
  bool is_fixed() const { return !is_open(worker_.spec); }

  const std::string& name() const override { return worker_.spec.name; }
  int rank() const override { return static_cast<int>(worker_.settings.rank); }
  int world_size() const override { return static_cast<int>(worker_.settings.world_size); }
  std::string step_on() const override { return steps_here() ? "workers" : "servers"; }
  int64_t step() const override { return worker_.steps; }
  bool resumed() const override { return resumed_; }
  bool skipped() const override { return worker_.skipped; }
  std::optional<double> grad_norm() const override;
  std::string digest() override;
  void join() override;
  void push_weights() override;
  void checkpoint() override;
  void register_state(const std::string& name, ScriptState::Save save,
                      ScriptState::Load load) override;
  std::map<int64_t, int64_t> staleness() override;

  int slot_count() const override { return static_cast<int>(worker_.spec.world_size); }
  uint64_t slot_seed(int64_t step, int slot) const override;
  uint64_t validation_seed(int64_t batch) const;
  int64_t begin_loop(const LoopPlan& plan) override;
  LoopTask task() const override { return loop().task(); }
  bool opens_step(Slot slot) const override { return slot.slot == 0 && !loop().is_step_open(); }
  std::optional<Slot> next_slot(int64_t total_steps,
                                const std::function<void(bool)>& advance) override;
  void begin_slot() override;
  void leave_slots() noexcept override;
  std::vector<int64_t> batch_indices(int64_t examples, int64_t batch_size, bool shuffle,
                                     Slot slot) override;
  // For a front end that reads streams, or loads ahead. As in LoopTracker and StepLoop.
  void end_epoch_with(int64_t step);
  std::pair<uint32_t, uint32_t> lease_pattern();
  int64_t weights_serial() const { return loop().weights_serial(); }
  void set_load_time(std::optional<double> seconds);

  void add_to_mean(double value, double weight, const std::string& name) override;
  std::map<std::string, double> means() override;
  std::map<std::string, double> validation() override;
  int64_t epoch() override { return worker_.loop.epoch(); }
  bool epoch_ended() override { return worker_.loop.epoch_ended(); }

  // From autograd's hooks, before and after it adds to a gradient. They wait for the network only
  // to finish an open step.
  void before_gradient(uint32_t tensor, const TensorView& gradient);
  void on_gradient(uint32_t tensor, TensorView gradient);
  void on_row_gradient(uint32_t table, RowGradient gradient);
  void on_sparse_gradient(uint32_t tensor, int64_t version);
  void forget_row_gradients(uint32_t table);
  /// While set, gradients stay here until the step. Returns the previous setting.
  bool hold_gradients(bool hold) { return holding_.exchange(hold); }
  /// The gradients are about to be zeroed.
  void forget_gradients(bool set_to_none = true);
  /// Whether a backward has run since the gradients were last zeroed or applied.
  bool has_run_backward();
  /// The optimizer has just been given one more parameter group.
  void on_group_added();
  /// For a framework that resumes from checkpoints of its own: its hyperparameters and schedule
  /// are not held against those of the checkpoint that the job has resumed from.
  void disown_resumption();

  // As those of RowClient.
  void read_rows(uint32_t table, std::span<const int64_t> ids, float* out);
  void fetch_rows(WantedRows wanted);
  void prefetch_rows(WantedRows wanted);

  // These two ask for something to be done to the averaged gradient of the next step.
  void clip(double max_norm);
  void unscale(double loss_scale);

  /// `samples` is the number of items that the loss is a sum over, if it is one.
  /// Returns true if it has left the step open.
  bool take_step(std::optional<int64_t> samples);
  /// Lets take_step() return before the weights are in. Throws UsageError if the job cannot.
  void allow_overlap();
  /// As those of PendingStep, if there is one. Every call that could tell finishes it too.
  void need(uint32_t tensor);
  void finish_step();
  void average_gradients(std::optional<int64_t> samples);

  // With OptimizerKind::OnWorkers, the front end calls these two when a backward is over. All jobs
  // send before any waits, so that their order does not matter.
  void send_gradients();
  void receive_gradients();
  // And these three around its optimizer's step, in place of take_step().
  void begin_local_step();
  /// Does what was asked of the gradients. Returns false if the step is to be skipped. A closure's
  /// every evaluation needs it again.
  bool prepare_gradients(std::optional<int64_t> samples);
  void end_local_step(bool skipped);
  /// In a job of local steps, for a worker that stands for a group of ranks.
  void set_island_size(uint32_t ranks);

  /// As fetch_state(). One rank alone may call it.
  std::vector<uint64_t> read_state(const CreateState& create);
  /// The same for the moving average. A tensor that is not created is its own average.
  void read_ema(const CreateState& create);
  /// Makes rank 0's `state` the servers'. Every rank calls it.
  void write_state(const OptimizerState& state);
  /// Throws UsageError, naming `call`, in an open job.
  void require_fixed(const char* call) const;
  /// The same, and also in a job that trains a remote module.
  void require_whole(const char* call) const;

  /// Waits for the final checkpoint, and leaves. Calling it again does nothing.
  void close();
  /// Leaves without joining: see Session::abandon().
  void abandon(const std::string& did) noexcept;
  /// The same, for a script that has simply let go of its optimizer.
  void drop() noexcept;

 private:
  /// What the script has asked for since the gradients were last zeroed or applied.
  struct Requests {
    std::optional<double> max_norm;
    std::optional<double> loss_scale;
    bool averaged = false;
    bool has_run_backward = false;
    bool backward_came_after = false;
    /// A tensor whose average was not finite, whatever the script has made of it since, or -1.
    int32_t overflowed = -1;
    bool has_no_samples = false;
  };

  /// Takes the lock, or throws in a forked child.
  std::unique_lock<CallMutex> lock_in_parent();
  /// The same, and throws if the job is over.
  std::unique_lock<CallMutex> enter();
  /// For a hook: the lock, unless there is no job left to tell.
  std::unique_lock<CallMutex> enter_quietly();
  bool is_forked() const;
  bool steps_here() const { return replicated_ != nullptr || local_ != nullptr; }
  void finish_pending_step();
  /// Whether the job starts from this worker's weights and state.
  bool is_source() const { return rank() == 0 || is_open(worker_.spec); }
  /// Throws UsageError in a job that has none.
  StepLoop& loop() const;
  /// Throws UsageError, naming `feature`, if the servers would ignore it.
  void require_new_servers(const char* feature) const;
  /// Adds the script's metrics, and what its loop has to say.
  void describe_step(msg::Commit& commit);
  // Two public calls, without the lock.
  void reset_gradients(bool set_to_none);
  void save();

  /// Gives a new job this worker's weights, or takes up one that exists.
  void start();
  void take_up(const msg::Started& started);
  void warn_of_siblings();
  void note_backward(uint32_t tensor);
  /// Throws UsageError unless the gradients can be used as the script has asked.
  void check_requests(std::optional<int64_t> samples) const;
  /// For step_on="workers": makes sure that they are averaged, and divides by `samples`.
  void settle_gradients(bool all, std::optional<int64_t> samples);
  /// Fills in the commit and the rows of `gradient`.
  void commit_gradients(Operation operation, std::span<const TensorView> gradients,
                        std::optional<int64_t> samples, StepGradient& gradient);
  void share_resized_buffers(msg::Commit& commit);

  const pid_t process_;
  CallMutex mutex_;
  /// Outlives `worker_`, whose packer may send to it.
  std::unique_ptr<StepMode> step_mode_;
  /// One of these is the same, if the optimizer runs here.
  ReplicatedStepMode* replicated_ = nullptr;
  LocalStepMode* local_ = nullptr;
  WorkerState worker_;
  const bool shares_buffers_;
  bool is_new_ = false;
  bool resumed_ = false;
  Requests requests_;
  /// From prepare_gradients(), as WorkerState::grad_norm.
  double local_norm_ = -1;
  ZeroGradTracker discards_;
  /// Only fixed and elastic jobs have one. An elastic job's is its StepMode.
  StepLoop* loop_ = nullptr;
  std::unique_ptr<StepLoop> fixed_loop_;
  std::unique_ptr<PendingStep> pending_step_;

  std::atomic<bool> holding_ = false;
  std::atomic<bool> closed_ = false;
};

}  // namespace shardstep
