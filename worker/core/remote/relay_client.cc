#include "worker/core/remote/relay_client.h"

#include <pthread.h>

#include <algorithm>

#include <fmt/format.h>

#include "common/base/text.h"
#include "common/net/relay.h"
#include "worker/core/net/network.h"
#include "worker/core/net/server_link.h"

namespace shardstep {

RelayClient::RelayClient(Settings settings, std::string name, Role role,
                         std::function<void(Mail)> deliver)
    : settings_(std::move(settings)),
      name_(std::move(name)),
      label_(fmt::format("job {}: remote module {}", quote(settings_.run), quote(name_))),
      role_(role),
      deliver_(std::move(deliver)),
      servers_(settings_.servers.size()),
      next_report_(began_ + std::min<Duration>(std::chrono::seconds(3), settings_.timeout() / 2)) {
  validate_name("job", settings_.run);
  validate_name("remote module", name_);
  keep_freed_memory(4 * relay::kWindow);
  thread_ = std::thread([this] {
    pthread_setname_np(pthread_self(), "shardstep-call");
    try {
      run();
    } catch (const std::exception& error) {
      deliver_(UnavailableError(fmt::format("{}: the network failed: {}", label_, error.what())));
    }
  });
}

RelayClient::~RelayClient() {
  stop();
  thread_.join();
}

void RelayClient::stop() {
  const std::lock_guard lock(mutex_);
  stopped_ = true;
  wakeup_.ring();
}

// ---- From other threads ----

void RelayClient::send(uint64_t pair, CallMessage call_message) {
  std::unique_lock lock(mutex_);
  const auto found = pairs_.find(pair);
  if (found == pairs_.end()) return;
  if (Pair& answered = found->second; !answered.unanswered.empty()) {
    answered.backlog -= answered.unanswered.front();
    answered.unanswered.pop_front();
  }
  const std::optional<BytePool> shared = servers_[found->second.link].shared_pool;
  lock.unlock();
  const size_t piece_bytes = shared ? relay::kSharedPieceBytes : relay::kPieceBytes;
  write_call_message(std::move(call_message), shared.value_or(private_pool_), piece_bytes,
                     [&](Bytes piece) {
                       {
                         const std::lock_guard again(mutex_);
                         const auto still = pairs_.find(pair);
                         if (still == pairs_.end()) return;
                         still->second.unsent.push_back(std::move(piece));
                         drain(pair, still->second);
                       }
                       wakeup_.ring();
                     });
}

void RelayClient::send_to_server(uint64_t server_id, Message message) {
  const std::lock_guard lock(mutex_);
  const auto server = std::find_if(servers_.begin(), servers_.end(),
                                   [&](const Server& each) { return each.id == server_id; });
  expect(server != servers_.end(), "a message is for an unknown server");
  sends_.emplace_back(server - servers_.begin(), std::move(message));
  wakeup_.ring();
}

void RelayClient::leave(uint64_t pair) {
  const std::lock_guard lock(mutex_);
  const auto entry = pairs_.extract(pair);
  if (!entry) return;
  sends_.emplace_back(entry.mapped().link, Message({}, msg::Unpaired{.pair = pair}));
  wakeup_.ring();
}

void RelayClient::drain(uint64_t id, Pair& pair) {
  // A host that is behind gives no credit, so calls wait in their caller's memory and not in its
  // own.
  const bool gives_credit = pair.backlog < 2 * relay::kWindow;
  for (; !pair.unsent.empty() && pair.in_flight < relay::kWindow; pair.unsent.pop_front()) {
    pair.in_flight += relay::cost(pair.unsent.front().size());
    const msg::Relay relay{.pair = id, .taken = gives_credit ? std::exchange(pair.taken, 0) : 0};
    sends_.emplace_back(pair.link, Message({}, relay, std::move(pair.unsent.front())));
  }
  if (!gives_credit || pair.taken < relay::kWindow / 4) return;
  const msg::Relay credit{.pair = id, .taken = std::exchange(pair.taken, 0)};
  sends_.emplace_back(pair.link, Message({}, credit, Bytes::copy_of("", relay::kFillerBytes)));
}

// ---- On its own thread ----

void RelayClient::run() {
  zmq::context_t context(1, static_cast<int>(1024 + 3 * servers_.size() * settings_.connections));
  const auto budget = std::make_shared<SharedBudget>();
  budget->limit = settings_.shared_memory;
  budget->on_shortage = say;
  std::deque<ServerLink> lines;
  for (size_t i = 0; i < servers_.size(); ++i)
    lines.emplace_back(context, settings_, i, settings_.servers[i], budget);
  // Before the links go, and so free blocks that a server may still be reading.
  const std::shared_ptr<void> stop_sharing(nullptr, [this](void*) {
    const std::lock_guard lock(mutex_);
    pairs_.clear();
    for (Server& server : servers_) server.shared_pool.reset();
  });
  std::vector<zmq::pollitem_t> items;
  for (bool stopped = false; !stopped;) {
    items = {{nullptr, wakeup_.fd(), ZMQ_POLLIN}};
    for (ServerLink& server_link : lines) server_link.add_poll_items(items);
    poll(items, next_tick_);
    if (items.front().revents != 0) wakeup_.clear();

    std::unique_lock lock(mutex_);
    for (size_t i = 0; i < lines.size(); ++i) {
      lines[i].read(items, *this);
      if (!servers_[i].shared_pool) servers_[i].shared_pool = lines[i].shared_pool();
    }
    on_tick(Clock::now());
    stopped = stopped_;
    auto sends = std::exchange(sends_, {});
    auto mail = std::exchange(mail_, {});
    lock.unlock();
    for (auto& [link, message] : sends) lines[link].send(std::move(message));
    for (Mail& each : mail) deliver_(std::move(each));
  }
}

void RelayClient::on_connected(size_t link) {
  if (greeted_) return;
  servers_[link].trouble = "accepts connections but does not answer as a Shardstep server";
  sends_.emplace_back(link, Message({}, msg::Hello{}));
}

void RelayClient::on_disconnected(size_t link, const std::string& why, Time now) {
  if (!greeted_) {
    servers_[link].trouble = why;
    return;
  }
  abort(
      PeerLostError(fmt::format("{}: server {} disconnected. Its process died, or its network did.",
                                label_, address(link))),
      now);
}

void RelayClient::on_message(size_t link, Message message, Time now) {
  if (stopped_) return;
  servers_[link].last_heard = now;
  if (const auto* relay = message.as<msg::Relay>()) {
    on_relay(*relay, message.payload());
  } else if (const auto* welcome = message.as<msg::Welcome>()) {
    on_welcome(link, welcome->server_id, now);
  } else if (const auto* absent = message.as<msg::Absent>()) {
    others_ = printable(absent->others);
  } else if (auto* paired = message.as<msg::Paired>()) {
    started_ = true;
    pairs_[paired->pair].link = link;
    mail_.emplace_back(std::move(*paired));
  } else if (auto* unpaired = message.as<msg::Unpaired>()) {
    pairs_.erase(unpaired->pair);
    mail_.emplace_back(std::move(*unpaired));
  } else if (const auto* failure = message.as<msg::Failure>()) {
    abort(error_from_peer(failure->code, failure->text), now);
  } else if (message.as<msg::Heartbeat>() == nullptr) {
    mail_.emplace_back(FromShard{servers_[link].id, std::move(message)});
  }
}

void RelayClient::on_welcome(size_t link, uint64_t server_id, Time now) {
  servers_[link].trouble.reset();
  servers_[link].id = server_id;
  const auto has_trouble = [](const Server& server) { return server.trouble.has_value(); };
  if (greeted_ || std::any_of(servers_.begin(), servers_.end(), has_trouble)) return;
  greeted_ = true;
  Offered offered;
  for (size_t i = 0; i < servers_.size(); ++i) {
    servers_[i].last_heard = now;
    offered.server_ids.push_back(servers_[i].id);
    sends_.emplace_back(i, role_ == Role::kHost
                               ? Message({}, msg::Offer{.job = settings_.run,
                                                        .name = name_,
                                                        .timeout_ms = settings_.timeout_ms})
                               : Message({}, msg::Seek{.job = settings_.run,
                                                       .name = name_,
                                                       .timeout_ms = settings_.timeout_ms,
                                                       .process = process_name()}));
  }
  started_ = role_ == Role::kHost;
  if (started_) mail_.emplace_back(std::move(offered));
}

void RelayClient::on_relay(const msg::Relay& relay, const Bytes& piece) {
  const auto found = pairs_.find(relay.pair);
  if (found == pairs_.end()) return;
  Pair& pair = found->second;
  pair.in_flight -= std::min(pair.in_flight, relay.taken);
  try {
    if (piece.size() > relay::kFillerBytes) {
      pair.taken += relay::cost(piece.size());
      pair.arriving += relay::cost(piece.size());
      if (auto call_message = pair.reader.read(piece)) {
        mail_.emplace_back(Delivery{relay.pair, std::move(*call_message)});
        if (role_ == Role::kHost) pair.backlog += pair.unanswered.emplace_back(pair.arriving);
        pair.arriving = 0;
      }
    }
    drain(relay.pair, pair);
  } catch (const std::exception& error) {  // One caller's fault is not to stop the others.
    sends_.emplace_back(pair.link, Message({}, msg::Unpaired{.pair = relay.pair}));
    mail_.emplace_back(msg::Unpaired{
        .pair = relay.pair, .trouble = fmt::format("sent what cannot be taken: {}", error.what())});
    pairs_.erase(found);
  }
}

void RelayClient::on_bad_message(size_t link, const Error& error, Time now) {
  abort(ProtocolError(fmt::format("server {}: {}", address(link), error.what())), now);
}

void RelayClient::abort(const Error& error, Time /*now*/) {
  if (!std::exchange(stopped_, true)) mail_.emplace_back(error);
}

void RelayClient::on_tick(Time now) {
  if (now < next_tick_) return;
  const Duration timeout = settings_.timeout();
  next_tick_ = now + heartbeat_interval(timeout);
  if (!started_ && now - began_ >= timeout) {
    return abort(UnavailableError(fmt::format(
                     "{} is not there after {}: {}. Check that the servers and its host are "
                     "running, and that all have the same SHARDSTEP_SERVERS and job name.",
                     label_, format_duration(timeout), waiting_for())),
                 now);
  }
  if (!started_ && now >= next_report_) {
    next_report_ = now + std::chrono::seconds(30);
    say(fmt::format("{} is not there after {}: {}.", label_, format_duration(now - began_),
                    waiting_for()));
  }
  for (size_t link = 0; greeted_ && link < servers_.size(); ++link) {
    if (now - servers_[link].last_heard > timeout) {
      return abort(PeerLostError(fmt::format(
                       "{}: server {} has been silent for {}. It is stopped or cut off.", label_,
                       address(link), format_duration(timeout))),
                   now);
    }
    sends_.emplace_back(link, Message({}, msg::Heartbeat{}));
  }
}

std::string RelayClient::waiting_for() const {
  for (size_t link = 0; link < servers_.size(); ++link) {
    if (const auto& trouble = servers_[link].trouble)
      return fmt::format("there is no server at {}, which {}", address(link), *trouble);
  }
  return "nobody serves that name, " + (others_.empty() ? "or any other" : "only " + others_);
}

}  // namespace shardstep
