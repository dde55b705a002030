#include "server/replication/election.h"

#include <algorithm>

#include <fmt/format.h>

namespace shardstep {
namespace {

/// How long it waits for a server that has neither refused nor said that it is free: if the job is
/// whole in the memory of the others, and if it is on their disks. Otherwise it waits for the
/// timeout.
constexpr std::chrono::milliseconds kShortPatience(300);
constexpr std::chrono::milliseconds kLongPatience(5000);
/// Waiting workers attach several times in this.
constexpr std::chrono::seconds kLifeWithoutWorkers(2);

bool is_free(const std::optional<msg::Polled>& answer) {
  return answer && answer->standing == wire::Standing::Free;
}

}  // namespace

Election::Election(ServerContext& server, Epoch epoch, const msg::Attach& first)
    : JobStateMachine(server, epoch, *first.spec),
      request_(first),
      servers_(spec().addresses.size()),
      began_(server.now),
      last_attach_(server.now),
      stall_{.why = "its servers are choosing a coordinator", .is_stalled = true} {}

std::optional<Assignment> Election::attach(Peer worker, const msg::Attach& request) {
  const bool is_alike = !first_difference(spec(), "", *request.spec, "") &&
                        lineage_of(request) == lineage_of(request_) &&
                        (request.spec->resume == Resume::Never) == (spec().resume == Resume::Never);
  if (is_alike) last_attach_ = out().now();
  if (is_alike && has_won()) return plan_;
  if (is_alike && verdict_) {
    out().server().effects.sends.push_back({worker, std::move(*verdict_)});
    abandon(PeerLostError(out().labelled("no run has begun.")));
    return std::nullopt;
  }
  out().send(worker, stall_);
  if (out().now() - last_attach_ > kShortPatience) {
    abandon(PeerLostError(out().labelled("other workers have come in place of the first.")));
    return std::nullopt;
  }
  if (plan_ || verdict_) return std::nullopt;
  request_.generation = std::max(request_.generation, request.generation);
  if (is_alike && request.continuation) request_.continuation = boxed(*request.continuation);
  decide();
  if (!plan_ && !verdict_) poll();
  return std::nullopt;
}

// ---- Polling ----

void Election::poll() {
  msg::Poll question;
  question.spec = boxed(spec());
  ++polls_;
  for (uint32_t i = 0; i < servers_.size(); ++i) {
    Server& server = servers_[i];
    if (server.standing != Server::Standing::kOutside || std::exchange(server.is_asked, true))
      continue;
    if (!server.link)
      server.link = i == place() ? kLocalMember : out().server().dial(spec().addresses[i], true);
    server.asked_in = polls_;
    out().send(*server.link, question);
  }
}

bool Election::expects_more() const {
  return std::ranges::any_of(servers_, [](const Server& server) {
    return server.answer ? server.answer->standing == wire::Standing::Running
                         : server.trouble.empty();
  });
}

bool Election::has_only_answers_after(uint64_t poll) const {
  return std::ranges::all_of(
      servers_, [&](const Server& server) { return !server.answer || server.answered_in > poll; });
}

void Election::decide() {
  const uint64_t error_since = std::exchange(error_since_, std::nullopt).value_or(polls_);
  std::vector<Ballot> ballots;
  stall_.coordinator = -1;
  // A server may take a timeout to miss the coordinator of its last run.
  stall_.is_stalled = !expects_more() || out().now() - began_ > timeout_of(spec());
  bool yields = false;
  for (const Server& server : servers_) {
    const std::optional<msg::Polled>& answer = server.answer;
    ballots.push_back({is_free(answer) ? &*answer : nullptr, answer ? printable(answer->why)
                                                             : server.trouble.empty()
                                                                 ? "does not answer"
                                                                 : server.trouble});
    if (!answer) continue;
    if (answer->standing == wire::Standing::Held) {
      stall_ = {.why = "it is being moved"};
      return;
    }
    // Of two elections, that of the server which is first in the list goes ahead.
    const bool is_earlier = std::cmp_less(answer->coordinator, place());
    if (answer->coordinator < 0 || std::cmp_equal(answer->coordinator, place()) ||
        (is_free(answer) && !is_earlier)) {
      continue;
    }
    stall_.coordinator = answer->coordinator;
    yields = yields || is_free(answer);
  }
  if (yields) return;

  Verdict verdict = plan_run(request_, ballots);
  auto* proposal = std::get_if<Proposal>(&verdict);
  Duration patience = timeout_of(spec());
  if (proposal != nullptr)
    patience =
        std::min<Duration>(patience / 2, proposal->plan.position ? kShortPatience : kLongPatience);
  const bool waits = expects_more() && out().now() - began_ < patience;
  if (const auto* moved = std::get_if<msg::Moved>(&verdict)) {
    verdict_.emplace(Epoch::kNone, *moved);
  } else if (std::holds_alternative<msg::Closed>(verdict)) {
    verdict_.emplace(Epoch::kNone, msg::Closed());
  } else if (const auto* stall = std::get_if<Stall>(&verdict)) {
    stall_.why = stall->why;
  } else if (const auto* error = std::get_if<Error>(&verdict)) {
    // An election outlives its workers a little, and a whole run may pass elsewhere in that time.
    // Answers from before and after that run, taken together, say that the job is lost.
    error_since_ = error_since;
    if (waits || !has_only_answers_after(error_since)) return;
    out().log(*error);
    verdict_.emplace(Epoch::kNone, to_failure(*error));
  } else if (proposal != nullptr && !waits) {
    claim(std::move(*proposal));
  }
}

void Election::claim(Proposal proposal) {
  stall_ = {.why = "its servers are starting a run", .is_stalled = true};
  plan_ = std::move(proposal.plan);
  msg::Claim request;
  request.spec = boxed(spec());
  request.map = boxed(plan_->map);
  request.record = boxed(std::move(proposal.record));
  std::vector<std::string> absent;
  for (uint32_t i = 0; i < servers_.size(); ++i) {
    Server& server = servers_[i];
    if (!server.link || !server.answer || !is_free(server.answer)) {
      absent.push_back(out().address_at(i));
      continue;
    }
    server.standing = Server::Standing::kClaimed;
    request.record->place = static_cast<int32_t>(i);
    request.polled_term = server.answer->record ? server.answer->record->term : 0;
    out().send(*server.link, request);
  }
  out().note(fmt::format("coordinating term {}{}{}", plan_->map.term,
                         absent.empty() ? "" : ", without ", fmt::join(absent, ", ")));
}

bool Election::has_won() const {
  return plan_ && !verdict_ &&
         std::ranges::count(servers_, Server::Standing::kClaimed, &Server::standing) == 0;
}

// ---- Events ----

std::vector<Peer> Election::peers() const {
  std::vector<Peer> peers;
  for (const Server& server : servers_) {
    if (server.link) peers.push_back(*server.link);
  }
  return peers;
}

Election::Server* Election::server_at(Peer peer) {
  const auto found = std::ranges::find(servers_, peer, &Server::link);
  return found == servers_.end() ? nullptr : &*found;
}

void Election::on_message(Peer from, Message& message) {
  Server* server = server_at(from);
  if (server == nullptr) return;
  const bool is_outside = server->standing == Server::Standing::kOutside;
  if (auto* answer = message.as<msg::Polled>()) {
    server->is_asked = false;
    if (!is_outside) return;
    check_answer(spec(), *answer);
    server->trouble.clear();
    server->answer = std::move(*answer);
    server->answered_in = server->asked_in;
    if (!plan_ && !verdict_) return decide();
    if (coordinator_ != nullptr && is_free(server->answer)) {
      const auto place = static_cast<uint32_t>(server - servers_.data());
      coordinator_->regroup(fmt::format("server {} is back.", out().address_at(place)));
    }
  } else if (const auto* resignation = message.as<msg::Resign>()) {
    if (is_outside) return;
    const Error why = error_from_peer(resignation->code, resignation->text);
    if (why.code() == ExitCode::kRunAgain || coordinator_ != nullptr) return abandon(why);
    verdict_.emplace(Epoch::kNone, to_failure(why));
  } else {
    expect(server->standing == Server::Standing::kClaimed, "a server joined a run unasked");
    server->standing = Server::Standing::kMember;
  }
}

void Election::on_peer_lost(Peer peer, const std::string& what) {
  Server* server = server_at(peer);
  if (server == nullptr) return;
  if (server->standing != Server::Standing::kOutside) {
    const auto place = static_cast<uint32_t>(server - servers_.data());
    return abandon(
        PeerLostError(out().labelled(fmt::format("server {} {}", out().address_at(place), what))));
  }
  out().server().hang_up(peer);
  *server = {.trouble = "cannot be reached"};
  if (!plan_ && !verdict_) decide();
}

void Election::on_tick() {
  if (coordinator_ == nullptr && out().now() - last_attach_ > kLifeWithoutWorkers)
    return abandon(PeerLostError(out().labelled("its workers have left before the run began.")));
  poll();
}

// ---- The end ----

void Election::advance() {
  if (finished() || coordinator_ == nullptr || !coordinator_->finished()) return;
  coordinator_->has_ended() ? finish(Message(epoch(), msg::End()))
                            : abandon(PeerLostError(out().labelled("its run is over.")));
}

void Election::abandon(const Error& why) {
  if (coordinator_ != nullptr && !coordinator_->finished()) coordinator_->on_server_lost(why);
  finish(Message(epoch(), to_failure(why)));
}

void Election::finish(const Message& farewell) {
  for (const Server& server : servers_) {
    if (!server.link) continue;
    if (server.standing != Server::Standing::kOutside)
      out().server().effects.sends.push_back({*server.link, farewell});
    out().server().hang_up(*server.link);
  }
  set_finished();
}

}  // namespace shardstep
