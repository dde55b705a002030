#include "worker/core/net/client.h"

#include <algorithm>

#include <fmt/format.h>

#include "common/base/text.h"
#include "common/wire/quantize.h"

namespace shardstep {
namespace {

using namespace std::chrono_literals;

constexpr Duration kFirstStartReport = 3s;
constexpr Duration kFirstRoundReport = 10s;
constexpr Duration kLaterReports = 30s;

}  // namespace

Client::Client(msg::Attach request, std::shared_ptr<const Placement> placement, Time now)
    : spec_(std::move(*request.spec)),
      own_shards_(placement->shard_count()),
      placement_(own_shards_ == spec_.addresses.size() ? std::move(placement)
                                                       : std::make_shared<Placement>(spec_)),
      request_(std::move(request)),
      links_(spec_.addresses.size() + 1),
      handshake_(spec_.addresses.size()),
      queues_(spec_.addresses.size(), PushQueue(spec_.chunk_bytes)),
      reductions_(spec_, own_shards_),
      encoder_(spec_.mode == Mode::Sync || spec_.mode == Mode::Local),
      timer_(now),
      now_(now),
      next_tick_(now),
      start_deadline_(now + timeout_of(spec_)),
      stage_since_(now),
      joining_since_(now) {
  request_.revision = kWireRevision;
  begin_waiting(Phase::kStarting, now);
}

// ---- Events from the network ----

void Client::on_message(size_t link, Message message, Time now) {
  if (stopped() || is_stale(link)) return;
  links_[link].last_heard = now_ = now;
  try {
    handle(link, message, now);
    timer_.set(phase_ != Phase::kIdle || !reductions_.empty(), steps_, now);
  } catch (const ProtocolError& error) {
    on_bad_message(link, error, now);
  } catch (const Error& error) {
    abort(error, now);
  }
}

void Client::on_bad_message(size_t link, const Error& error, Time now) {
  if (is_stale(link)) return;
  abort(ProtocolError(fmt::format("server {}: {}", address_of(link), error.what())), now);
}

void Client::handle(size_t link, Message& message, Time now) {
  if (const auto* failure = message.as<msg::Failure>()) return on_failure(link, *failure);
  if (phase_ == Phase::kLeaving || stage_ >= Stage::kParting) return;
  if (on_joining_message(link, message) || message.epoch() != epoch_) return;
  if (link == control_link()) return on_control_message(message, now);
  on_shard_message(link, message);
}

void Client::on_control_message(Message& message, Time now) {
  if (const auto* heartbeat = message.as<msg::Heartbeat>()) {
    coordinator_waits_for_ = printable(heartbeat->waiting_for);
    if (heartbeat->restoring) start_deadline_ = now + timeout_of(spec_);
  } else if (const auto* notice = message.as<msg::Notice>()) {
    effects_.notes.push_back(printable(notice->text));
  } else if (const auto* question = message.as<msg::AskReport>()) {
    question_ = *question;
    pass_on_question();
  } else if (auto* saved = message.as<msg::Checkpointed>()) {
    on_answer(std::move(*saved));
  } else if (auto* lease = message.as<msg::Lease>()) {
    on_lease(std::move(*lease), now);
  } else if (const auto* hurry = message.as<msg::Hurry>()) {
    effects_.events.emplace_back(*hurry);
  } else if (const auto* turn = message.as<msg::Turn>()) {
    steps_ = turn->steps;
    on_answer(*turn);
  } else if (const auto* probe = message.as<msg::Probe>()) {
    expect(probe->shard < control_link(), "a shard that does not exist has lost a worker");
    on_server_lost(probe->shard, "has lost its connection to a worker.");
  } else if (const auto* request = message.as<msg::SendBuffers>()) {
    if (request->round != round_) return;
    for (OutgoingChunk& chunk : std::exchange(buffers_, {})) push(std::move(chunk));
  } else {
    expect(message.as<msg::Closed>() != nullptr &&
               (phase_ == Phase::kInRound || phase_ == Phase::kAsking),
           "a coordinator's message is out of turn");
    stop(msg::Closed());
  }
}

void Client::pass_on_question() {
  if (question_ && question_->round == round_ &&
      (phase_ == Phase::kInRound || !reductions_.empty()))
    effects_.events.emplace_back(*std::exchange(question_, std::nullopt));
}

void Client::on_answer(ClientEvent answer) {
  expect(phase_ == Phase::kAsking, "an answer is out of turn");
  phase_ = Phase::kIdle;
  journal_.call = nullptr;
  effects_.events.push_back(std::move(answer));
}

void Client::on_lease(msg::Lease lease, Time now) {
  round_ = lease.round;
  steps_ = lease.step;
  slot_ = lease.slot;
  attempt_ = lease.attempt;
  for (PushQueue& queue : queues_) queue.clear();
  if (!lease.counted) committed_.clear();
  encoder_.end_round(std::exchange(committed_, {}));
  on_answer(std::move(lease));
  if (spec_.mode == Mode::Local) fetch(-1, now);
}

void Client::on_shard_message(size_t shard, Message& message) {
  if (message.as<msg::Credit>() != nullptr) {
    queues_[shard].credit(now_);
    drain(shard);
  } else if (auto* data = message.as<msg::Data>()) {
    on_data(shard, std::move(*data), message.payload());
  } else if (const auto* result = message.as<msg::Reduced>()) {
    on_reduced(shard, *result, message.payload());
  } else if (const auto* run = message.as<msg::StateRun>()) {
    expect(links_[shard].owes_done, "optimizer state is out of turn");
    effects_.events.emplace_back(IncomingStateRun{*run, message.payload()});
  } else if (const auto* rows = message.as<msg::Rows>()) {
    on_rows(shard, *rows, message.payload());
  } else if (auto* done = message.as<msg::Done>()) {
    on_done(shard, std::move(*done));
  } else {
    expect(message.as<msg::Heartbeat>() != nullptr, "a shard's message is not for a worker");
  }
}

void Client::on_rows(size_t shard, const msg::Rows& rows, const Bytes& payload) {
  expect(links_[shard].owes_done && rows.round == round_, "rows are out of turn");
  OutgoingRows lists = {
      {RowBlock::parse(spec_, rows.tensor, static_cast<uint32_t>(shard), payload)}};
  if (own_shards_ != control_link()) lists = regroup_rows(lists, own_shards_);
  for (std::vector<RowBlock>& list : lists) {
    for (RowBlock& block : list)
      effects_.events.emplace_back(IncomingRows{rows.array, std::move(block)});
  }
}

void Client::on_data(size_t shard, msg::Data data, Bytes payload) {
  const auto& chunks = placement_->chunks();
  expect(data.chunk < chunks.size() && chunks[data.chunk].shard == shard,
         "a chunk does not fit the job");
  queues_[shard].on_answer(data.chunk);
  drain(shard);
  if (data.is_preview) return void(previews_[data.chunk] = {data, std::move(payload)});
  if (data.round < round_) return;
  expect(links_[shard].owes_done && data.round == round_, "a chunk is out of turn");
  if (auto preview = previews_.extract(data.chunk); preview && data.as_previewed)
    return hand_over(std::move(preview.mapped().data), preview.mapped().payload);
  if (chunk_carrier_ && data.is_for_host) mail_->send_to_others(data, payload);
  hand_over(std::move(data), payload);
}

void Client::hand_over(msg::Data data, const Bytes& payload) {
  Bytes values = decoder_.decode(spec_, placement_->chunks()[data.chunk], data, payload);
  effects_.events.emplace_back(IncomingChunk{std::move(data), std::move(values)});
}

void Client::on_reduced(size_t shard, const msg::Reduced& header, Bytes result) {
  const PieceKey key = key_of(header);
  if (header.codec != Codec::None && !result.empty())
    result = dequantize(header.codec, one_segment(header.bytes), result, {}, pool_);
  const bool is_new = reductions_.on_answer(shard, key, result.size(), now_);
  if (is_new && (!piece_carrier_ || piece_carrier_->on_result(key, result))) {
    reductions_.finish(key);
    effects_.events.emplace_back(IncomingPiece{key, result});
  }
  follow_carriers();
  send_pieces(shard);
}

void Client::on_done(size_t shard, msg::Done done) {
  if (done.round < round_) return;
  expect(links_[shard].owes_done && done.round == round_, "a round ended out of turn");
  const size_t tensors = spec_.tensors.size();
  expect(
      !done.index || (done.index->steps.size() == tensors && done.index->arrays.size() == tensors),
      "the optimizer state does not fit the job");
  links_[shard].owes_done = false;
  done.gone = done.gone || outcome_.gone;
  done.staleness = std::max(done.staleness, outcome_.staleness);
  if (done.resized_buffers.empty()) done.resized_buffers = std::move(outcome_.resized_buffers);
  if (done.metrics.empty()) done.metrics = std::move(outcome_.metrics);
  if (done.state.empty()) done.state = std::move(outcome_.state);
  // In an asynchronous job each shard counts only the steps of its own tensors.
  for (size_t i = 0; done.index && outcome_.index && i < spec_.tensors.size(); ++i) {
    done.index->steps[i] = std::max(done.index->steps[i], outcome_.index->steps[i]);
    done.index->arrays[i] |= outcome_.index->arrays[i];
  }
  outcome_ = std::move(done);
  if (std::any_of(links_.begin(), links_.end(), [](const Link& l) { return l.owes_done; })) return;
  if (phase_ == Phase::kInRound) {
    continuation_.is_saved = false;
    journal_.begin_round(!is_open(spec_) && (is_replicated(spec_) || outcome_.is_moving));
  }
  if (phase_ != Phase::kInRound || !chunk_carrier_) return end_wait();
  is_round_answered_ = true;
  chunk_carrier_->finish();
  follow_carriers();
}

void Client::end_wait() {
  if (phase_ == Phase::kInRound) {
    ++round_;
    is_round_answered_ = false;
    reductions_.end_round();
    if (outcome_.operation == Operation::Step) ++steps_;
    const bool applies = outcome_.operation <= Operation::Average && outcome_.skipped.empty();
    if (chunk_carrier_ && rounds_gradients(spec_) && applies)
      committed_ = chunk_carrier_->revisions();
    if (!outcome_.skipped.empty()) committed_.clear();
    encoder_.end_round(std::exchange(committed_, {}));
    buffers_.clear();
    for (PushQueue& queue : queues_) queue.clear();  // A skipped step leaves chunks unsent.
  }
  decoder_.end_round();
  if (auto news = std::exchange(after_flush_, std::nullopt)) {
    effects_.sends.emplace_back(control_link(), std::move(*news));
    if (spec_.mode == Mode::Local) return begin_waiting(Phase::kAsking, now_);
    if (awaits_adoption_) return begin_waiting(Phase::kFetching, now_);
  }
  if (std::exchange(awaits_adoption_, false)) {
    continuation_.is_saved = false;
    journal_.shares.clear();
  }
  journal_.call = nullptr;
  phase_ = Phase::kIdle;
  effects_.events.emplace_back(std::exchange(outcome_, {}));
}

void Client::on_tick(Time now) {
  now_ = now;
  if (stopped() || now < next_tick_) return;
  next_tick_ = now + heartbeat_interval(spec_);
  const Duration timeout = timeout_of(spec_);
  if (leaving_because_) {
    if (now - waiting_since_ >= kFarewell) stop(*leaving_because_);
    return;
  }
  if (!is_joined() && !tick_joining()) return;
  report_waiting(now);
  check_host(now);
  if (stopped()) return;
  for (size_t link = links_.size(); link-- > 0;) {
    if (is_joined() && now - links_[link].last_heard > timeout) {
      return on_server_lost(link, fmt::format("has been silent for {}. It is stopped or cut off.",
                                              format_duration(timeout)));
    }
    if (link == control_link()) {
      send_anyway(link, heartbeat_for_coordinator(now));
    } else if (links_[link].is_open) {
      send_anyway(link, msg::Heartbeat());
    }
  }
}

msg::Heartbeat Client::heartbeat_for_coordinator(Time now) {
  msg::Heartbeat heartbeat;
  heartbeat.activity = std::make_unique<msg::Activity>(timer_.tell(now));
  heartbeat.activity->process = process_;
  if (reduces(spec_)) {
    heartbeat.collectives = std::make_unique<msg::CollectiveActivity>(reductions_.activity(now));
    heartbeat.collectives->round = round_;
  }
  return heartbeat;
}

void Client::abort(const Error& error, Time now) {
  if (phase_ >= Phase::kLeaving) return;
  if (epoch_ == Epoch::kNone) return stop(error);
  send_anyway(control_link(), msg::Abort{.code = error.exit_code(),
                                         .text = error.what(),
                                         .between_rounds = phase_ == Phase::kIdle});
  phase_ = Phase::kLeaving;
  leaving_because_ = error;
  waiting_since_ = now;
}

Client::Effects Client::take_effects() {
  if (mail_) effects_.host_sends = std::exchange(mail_->outbox, {});
  return std::exchange(effects_, {});
}

void Client::stop(ClientEvent last_event) {
  phase_ = Phase::kStopped;
  effects_.events.push_back(std::move(last_event));
}

// ---- Saying what it waits for ----

void Client::begin_waiting(Phase phase, Time now) {
  phase_ = phase;
  waiting_since_ = now;
  timer_.set(true, steps_, now);
  const bool starting = phase == Phase::kStarting;
  next_report_ =
      now + std::min(starting ? kFirstStartReport : kFirstRoundReport, timeout_of(spec_) / 2);
  if (is_joined()) coordinator_waits_for_.clear();
  for (size_t shard = 0; shard < control_link(); ++shard)
    links_[shard].owes_done = !starting && phase != Phase::kAsking;
}

void Client::report_waiting(Time now) {
  if (now < next_report_ || (phase_ == Phase::kIdle && reductions_.empty())) return;
  Duration waited = now - waiting_since_;
  std::string where =
      phase_ == Phase::kStarting ? "for the start" : fmt::format("at step {}", steps_);
  if (phase_ == Phase::kIdle) {
    const msg::CollectiveCall oldest = reductions_.activity(now).unfinished.front();
    waited = std::chrono::milliseconds(oldest.age_ms);
    if (waited < std::min(kFirstRoundReport, timeout_of(spec_) / 2)) return;
    if (is_process_group(spec_)) where = "in a collective";
  }
  next_report_ = now + kLaterReports;
  effects_.notes.push_back(fmt::format("{}: {} has waited {} {}: {}.", job_label(spec_),
                                       worker_label(request_.rank, request_.name),
                                       format_duration(waited), where, waiting_for()));
}

std::string Client::waiting_for() const {
  const bool needs_all = stage_ == Stage::kHandshake || epoch_ != Epoch::kNone;
  if (const auto complaint = needs_all ? handshake_.complaint(spec_) : std::nullopt) {
    return fmt::format("{}{} {}", worker_label(request_.rank, request_.name),
                       is_open(spec_) ? "" : fmt::format(" of {}", spec_.world_size), *complaint);
  }
  if (!coordinator_waits_for_.empty()) return coordinator_waits_for_;
  if (!is_joined() && interruption_)
    return "its last attempt has failed, since " + std::string(interruption_->what());
  const auto late = std::find_if(links_.begin(), links_.end(), [](auto& l) { return l.owes_done; });
  if (const auto rank = chunk_carrier_ ? chunk_carrier_->unfinished_rank() : std::nullopt;
      rank && late == links_.end() && phase_ == Phase::kInRound) {
    return fmt::format("rank {}, on this host, has not passed on all the weights that it carries",
                       *rank);
  }
  return fmt::format("server {} has not finished its answer",
                     address_of(late == links_.end() ? 0 : late - links_.begin()));
}

}  // namespace shardstep
