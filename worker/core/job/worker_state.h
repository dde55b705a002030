#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "worker/core/embedding/row_client.h"
#include "worker/core/job/gradient_pusher.h"
#include "worker/core/job/loop_tracker.h"
#include "worker/core/job/metric_recorder.h"
#include "worker/core/job/script_state.h"
#include "worker/core/job/weight_guard.h"
#include "worker/core/remote/remote_modules.h"
#include "worker/core/session/reconnecting_session.h"

namespace shardstep {

/// The parts of a WorkerCore, and the moves that every kind of job makes with them. WorkerCore's
/// mutex guards all but the atomics.
struct WorkerState {
  /// Returns once the job has started. `tensors` marks frozen parameters as Frozen.
  WorkerState(const Options& options, Settings its_settings, std::vector<TensorSpec> tensors,
              OptimizerKind optimizer, ModelAdapter& its_model, Network& network);

  /// The same, with the job's own chunks if it has moved.
  static WorkerState join(const Options& options, std::vector<TensorSpec> tensors,
                          OptimizerKind optimizer, ModelAdapter& model, Network& network);

  Session& session() const { return sessions->session(); }
  /// These two throw UsageError if the script has changed what it may not.
  std::vector<TensorView> values();
  ParameterGroups groups();
  /// The values, once it is sure that the script has made no edit that the servers would undo.
  std::vector<TensorView> unedited_values(const ParameterGroups& now);
  /// Throws UsageError if the model no longer has a parameter that the job trains for it.
  void require_same_parameters();
  /// The session that can tell an edit from one that was undone. An open job has none, since its
  /// servers may have moved on.
  Session* referee() const { return is_open(spec) ? nullptr : &session(); }

  msg::Commit new_commit(Operation operation) const;
  /// Packs the chunks that have any of `tensors`, and enters them in `commit`.
  void pack_all(ChunkPacker& with, std::span<const TensorView> tensors, msg::Commit& commit,
                const ChunkPacker::Send& to);
  void pack_buffers(std::span<const TensorView> all, msg::Commit& commit,
                    const ChunkPacker::Send& to);
  /// For a step of a fixed job. Rank 0 pushes its buffers, and another gets them to keep ready.
  std::vector<OutgoingChunk> offer_buffers(std::span<const TensorView> all, msg::Commit& commit);
  /// Pushes the chunks and the Sparse rows of `tensors`.
  void push_whole(ChunkPacker& with, std::span<const TensorView> tensors, msg::Commit& commit);

  /// What begins a fixed round.
  ClientHandle::Command commit_command(msg::Commit commit, std::vector<OutgoingChunk> buffers);
  /// Takes part in a fixed round.
  msg::Done run_round(msg::Commit commit, std::vector<OutgoingChunk> buffers,
                      const Session::OnChunk& on_chunk);
  /// Runs a wait, and writes the weights and rows that arrive during it into the model, whose
  /// values() are `all`.
  msg::Done install(std::span<const TensorView> all,
                    const std::function<msg::Done(const Session::OnChunk&)>& wait);
  /// The model keeps its own values of the tensors that `leaves_out` picks.
  msg::Done pull_weights(const std::function<bool(uint32_t)>& leaves_out = {});
  /// Takes part in the round that makes the weights of the `source` everybody's.
  void set_weights(bool source);
  void record_step(const msg::Done& done, bool overflow_is_expected);

  const Settings settings;
  std::atomic<int64_t> steps = 0;
  OpenWorkerRegistration registration;
  ModelAdapter& model;
  RemoteModules remotes;
  JobSpec spec;
  /// As TensorView::device, for all of the model.
  const int device;
  const std::shared_ptr<const Placement> placement;

  /// These outlive `packer`, whose thread sends through them.
  std::unique_ptr<ReconnectingSession> sessions;
  /// Where packed gradients go. It changes only while the packer is flushed.
  ChunkPacker::Send route;
  const ChunkPacker::Send to_session;
  std::unique_ptr<ChunkPacker> packer;
  HostPacker state_packer;
  GradientPusher pusher;
  WeightGuard guard;
  ScriptState script;
  LoopTracker loop;
  MetricRecorder metrics;
  RowClient rows;
  /// Whether the script may go on while chunks are leaving, so that they must be copies.
  bool overlaps = false;
  /// Whether the servers want one before the next step.
  bool owes_snapshot = false;
  /// If set, it is called now and then during a wait.
  std::function<void()> on_wait;
  /// Set while a state array is being fetched.
  std::function<void(const RowBlock&)> on_state_rows;

  std::atomic<bool> skipped = false;
  /// Negative if the last step did not clip.
  std::atomic<double> grad_norm = -1;

 private:
  Bytes room_for(const Chunk& chunk);
  void on_rows(const IncomingRows& incoming);
  void accept_written();

  /// The parameters that install() has written so far.
  std::vector<uint32_t> written_;
  uint64_t unexpected_skips_ = 0;
  BytePool copies_;
};

}  // namespace shardstep
