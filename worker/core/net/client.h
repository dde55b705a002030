#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/base/clock.h"
#include "common/job/hyperparameters.h"
#include "common/job/placement.h"
#include "common/job/shard_map.h"
#include "common/wire/message.h"
#include "worker/core/host/chunk_carrier.h"
#include "worker/core/host/piece_carrier.h"
#include "worker/core/net/compute_wait_timer.h"
#include "worker/core/net/gradient_encoder.h"
#include "worker/core/net/handshake.h"
#include "worker/core/net/link_listener.h"
#include "worker/core/net/push_queue.h"
#include "worker/core/net/reduce_queue.h"
#include "worker/core/net/round_journal.h"
#include "worker/core/net/weight_decoder.h"

namespace shardstep {

/// Has a worker's job and its request be for the servers that it has `moved` to, in the same
/// chunks.
inline void follow_move(const msg::Moved& moved, JobSpec& spec, msg::Attach& request) {
  spec.cut_for = static_cast<uint32_t>(cut_count(spec));
  spec.addresses = moved.servers;
  spec.server_ids.assign(moved.servers.size(), 0);
  request.generation = moved.generation;
}

/// A worker's side of the protocol, as a state machine without I/O.
///
/// Link i leads to shard i. One more, control_link(), leads to the coordinator, so that a commit
/// never waits behind chunks.
///
/// In a fixed job that has replicas or is moved, it outlasts the run: it attaches to the next and
/// sends again what it had sent in its round. The training thread sees only a longer wait.
class Client final : public LinkListener {
 public:
  struct Effects {
    std::vector<std::pair<size_t, Message>> sends;
    /// Links to close and to dial anew, at address_of(), after the sends. There may now be more
    /// links, or fewer.
    std::set<size_t> dials;
    /// For other ranks of this host.
    std::vector<std::pair<uint32_t, Message>> host_sends;
    std::vector<ClientEvent> events;
    /// For the user to read.
    std::vector<std::string> notes;
  };

  /// The server ids in the request's job are filled in as the servers answer.
  Client(msg::Attach request, std::shared_ptr<const Placement> placement, Time now);

  size_t control_link() const { return spec_.addresses.size(); }
  const std::string& address_of(size_t link) const {
    return spec_.addresses[handshake_.server_of(link)];
  }
  /// How the job's status is to name this process.
  void set_process(std::string name) { process_ = std::move(name); }
  /// Offers to sum with the workers that give the same `id`. As in Attach.
  void offer_host_sums(uint64_t id, bool insists);
  /// Set from when the others of its host may dial it.
  std::optional<Epoch> host_epoch() const;
  /// Null unless the job has started, and its hosts sum.
  const HostGroup* host() const { return mail_ ? &mail_->host : nullptr; }

  // From the network.
  void on_connected(size_t link) override;
  void on_disconnected(size_t link, const std::string& why, Time now) override;
  void on_message(size_t link, Message message, Time now) override;
  void on_bad_message(size_t link, const Error& error, Time now) override;
  /// No message means that the rank has gone.
  void on_host_message(uint32_t rank, std::optional<Message> message, Time now);

  /// Also tells it the time of the calls that follow.
  void on_tick(Time now);

  // From the training thread. These have no answer.
  void push(OutgoingChunk chunk);
  /// For a script whose next forward begins while the weights are still coming.
  void favour_first_layers();
  void push_rows(const OutgoingRows& rows);
  /// Its result comes as an IncomingPiece, whatever the worker is then waiting for.
  void reduce(OutgoingPiece piece, Time now);
  void abstain(const msg::Abstain& news);
  /// These two are for a snapshot. Runs of consecutive `stripe`s go to different shards.
  void upload(const msg::SnapshotChunk& header, const Bytes& weights);
  void upload(uint64_t stripe, const msg::StateRun& header, const Bytes& values);
  /// Answers AskReport, and has its round.
  void report(msg::Report report);
  /// For Computing and GiveBack.
  template <typename News>
  void tell(News news) {
    if (phase_ == Phase::kIdle) send(control_link(), std::move(news));
  }

  // Each of these has its answer before any other call but abort(). It is Done, unless one says.

  /// Takes part in a fixed round, which may end in Closed. `buffers` are pushed only if the
  /// coordinator asks for them.
  void commit(msg::Commit commit, std::vector<OutgoingChunk> buffers, Time now);
  /// Commits the leased slot, and waits until every shard holds what was pushed for it. In a job of
  /// local steps a Lease answers it, or a Request, and a fetch() follows that by itself.
  void deliver(msg::Commit commit, Time now);
  /// Waits until every shard holds what was sent to it.
  void flush(Time now);
  /// Follows a flush().
  void finish_snapshot(msg::Snapshot share, Time now);
  /// Begins the asynchronous push that is number `commit.round`. Its chunks and rows follow.
  void apply(const msg::Commit& commit, Time now);
  void fetch(int array, Time now);
  /// Deferred lookups have no answer of their own.
  void look_up(Lookups lookups, Time now);
  /// Answered by Checkpointed.
  void checkpoint(msg::Report report, uint64_t digest, Time now);
  /// For Request, Accept, NextTurn and Leave.
  template <typename Question>
  void ask(Question question, Time now) {
    if (phase_ >= Phase::kLeaving) return;
    send(control_link(), std::move(question));
    begin_waiting(Phase::kAsking, now);
  }

  /// Tells the coordinator why this worker is leaving, and then stops with that error.
  void abort(const Error& error, Time now) override;

  bool stopped() const { return phase_ == Phase::kStopped; }
  Time next_tick() const { return next_tick_; }
  Effects take_effects();

 private:
  /// How long a worker that leaves a run waits for the coordinator to hear why.
  static constexpr std::chrono::seconds kFarewell{1};

  /// How far it is in a run.
  enum class Stage {
    kHandshake,
    kAttaching,
    kJoined,
    /// It has lost a server, and waits to hear from the coordinator whether the job goes on.
    kParting,
    /// Between two attempts to join.
    kResting
  };
  /// What the training thread is waiting for.
  enum class Phase { kStarting, kIdle, kInRound, kFetching, kAsking, kLeaving, kStopped };

  struct Link {
    Time last_heard;
    /// Whether this shard's Done is still to come.
    bool owes_done = false;
    /// Whether Flush is to follow the chunks that wait for credit.
    bool flushing = false;
    bool is_open = false;
  };

  // In client_joining.cc.
  /// Returns false if the message is about something else.
  bool on_joining_message(size_t link, Message& message);
  void on_failure(size_t link, const msg::Failure& failure);
  void on_welcome(size_t link, const msg::Welcome& welcome);
  void choose_coordinator();
  void attach();
  void on_busy(const msg::Busy& busy);
  void on_moved(const msg::Moved& moved);
  void on_admitted(Epoch epoch, const msg::Admitted& admitted);
  void open(size_t shard);
  void start_when_open();
  void continue_run(const msg::Started& started);
  void on_server_lost(size_t link, const std::string& what);
  bool can_rejoin() const;
  void note_interruption(const Error& why);
  void leave_run(const Error& why);
  void rejoin(const Error& why);
  void dial_all();
  /// Returns false if it has given up, or has no run to send heartbeats to.
  bool tick_joining();
  /// Whether what comes on the link is from before it was dialled anew.
  bool is_stale(size_t link) const {
    return link >= links_.size() || effects_.dials.contains(link);
  }
  bool is_joined() const { return stage_ == Stage::kJoined; }

  void handle(size_t link, Message& message, Time now);
  void on_answer(ClientEvent answer);
  void on_lease(msg::Lease lease, Time now);
  void on_control_message(Message& message, Time now);
  void on_shard_message(size_t shard, Message& message);
  void on_data(size_t shard, msg::Data data, Bytes payload);
  /// Throws ProtocolError unless it fits its chunk.
  void hand_over(msg::Data data, const Bytes& payload);
  void on_reduced(size_t shard, const msg::Reduced& header, Bytes result);
  void on_done(size_t shard, msg::Done done);
  void end_wait();
  void join_host(std::span<const uint32_t> host_sizes);
  /// Acts on what the carriers have made ready.
  void follow_carriers();
  void check_host(Time now);
  void queue(OutgoingChunk chunk);
  void line_up(OutgoingChunk chunk);
  /// Has `call` made again if the run ends before its answer.
  template <typename Call>
  void remember(const Call& call) {
    if (journal_.is_kept()) journal_.call = call;
  }
  void send_commit(msg::Commit commit);
  void send_rows(const OutgoingRows& rows);
  void send_lookups(Lookups lookups);
  void send_abstention();
  void upload(const RoundJournal::Entry& share);
  void on_rows(size_t shard, const msg::Rows& rows, const Bytes& payload);
  void drain(size_t shard);
  void send_pieces(size_t shard);
  /// Passes on an AskReport, once the training thread is in a wait of its round.
  void pass_on_question();
  msg::Heartbeat heartbeat_for_coordinator(Time now);
  void begin_waiting(Phase phase, Time now);
  void report_waiting(Time now);
  std::string waiting_for() const;
  void stop(ClientEvent last_event);

  /// Between two runs it sends nothing. What must not be lost is in the journal.
  template <typename Body>
  void send(size_t link, Body body, Bytes payload = {}) {
    if (is_joined()) send_anyway(link, std::move(body), std::move(payload));
  }
  template <typename Body>
  void send_anyway(size_t link, Body body, Bytes payload = {}) {
    effects_.sends.emplace_back(link, Message(epoch_, std::move(body), std::move(payload)));
  }

  JobSpec spec_;
  /// How many the training thread places rows and pieces for. After a move `spec_` may have others.
  size_t own_shards_;
  /// For `spec_`.
  std::shared_ptr<const Placement> placement_;
  /// Without its job.
  msg::Attach request_;
  Epoch epoch_ = Epoch::kNone;
  Stage stage_ = Stage::kHandshake;
  Phase phase_ = Phase::kStarting;
  std::vector<Link> links_;
  Handshake handshake_;
  std::vector<PushQueue> queues_;
  bool favours_first_layers_ = false;
  ReduceQueue reductions_;
  /// The least of the servers'.
  uint32_t revision_ = kWireRevision;
  /// Where hosts sum it has this, and one of the carriers.
  std::shared_ptr<HostMail> mail_;
  /// Of the run in which it began to, which names its links to the other ranks.
  Epoch host_epoch_ = Epoch::kNone;
  std::optional<ChunkCarrier> chunk_carrier_;
  std::optional<PieceCarrier> piece_carrier_;
  /// The ranks of its host that have gone, and when.
  std::map<uint32_t, Time> departed_;
  /// By chunk: the last, until the next fetch.
  std::map<uint32_t, IncomingChunk> previews_;
  GradientEncoder encoder_;
  /// The revisions of this round's commit, if they may be applied.
  std::vector<uint32_t> committed_;
  WeightDecoder decoder_;
  /// For quantised pieces.
  BytePool pool_;
  ComputeWaitTimer timer_;
  std::string process_;
  Effects effects_;

  uint64_t round_ = 0;
  uint32_t slot_ = 0;
  /// Only a job with leases has more than one for a slot.
  uint32_t attempt_ = 1;
  uint64_t steps_ = 0;
  std::vector<OutgoingChunk> buffers_;
  std::optional<msg::AskReport> question_;
  /// To be sent when the shards have answered.
  std::optional<Message> after_flush_;
  /// What they have answered so far.
  msg::Done outcome_;

  Time now_;
  Time next_tick_;
  Time waiting_since_;
  /// When to give up on the start. It moves on while the servers are at work on the job.
  Time start_deadline_;
  /// Set while it is to attach again, at the next tick.
  bool turned_away_ = false;
  Time next_report_;
  /// From the coordinator's last heartbeat.
  std::string coordinator_waits_for_;
  std::optional<Error> leaving_because_;

  /// From Admitted on.
  uint32_t seat_ = 0;
  ShardMap map_;
  /// Until every shard has been opened.
  std::optional<msg::Started> started_;
  /// The server that Busy has named.
  std::optional<uint32_t> preferred_;
  /// When the stage began, and when it first tried to join this run.
  Time stage_since_;
  Time joining_since_;
  Time interrupted_at_;
  /// What has ended its last run, or its last attempt to join one.
  std::optional<Error> interruption_;
  /// Its `round`, `steps` and `pieces` are filled in when it attaches.
  msg::Continuation continuation_;
  RoundJournal journal_;
  /// The shards have ended the round, and other ranks of its host have not.
  bool is_round_answered_ = false;
  /// The last, and whether this run's shards have had it.
  std::optional<msg::Abstain> abstention_;
  bool has_abstained_ = false;
  uint32_t snapshots_ = 0;
  bool awaits_adoption_ = false;
};

}  // namespace shardstep
