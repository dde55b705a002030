#include "server/relay/module_relay.h"

#include <array>
#include <cstring>

#include <fmt/format.h>

#include "common/base/text.h"
#include "common/net/relay.h"

namespace shardstep {

bool ModuleRelay::on_message(Peer from, Message& message) {
  const auto known = parties_.find(from);
  if (known != parties_.end()) known->second.last_heard = server_.now;
  if (const auto* offer = message.as<msg::Offer>()) {
    on_offer(from, *offer);
  } else if (const auto* seek = message.as<msg::Seek>()) {
    validate_name("process", seek->process);
    Party& caller = admit(from, {seek->job, seek->name}, seek->timeout_ms);
    caller.seeking_as = seek->process;
    answer_seeker(from, caller);
  } else if (const auto* relay = message.as<msg::Relay>()) {
    if (known != parties_.end()) pass_on(known->second, *relay, message.payload());
  } else if (const auto* farewell = message.as<msg::Unpaired>()) {
    if (known != parties_.end()) unpair(from, farewell->pair, "");
  } else {
    return false;
  }
  return true;
}

ModuleRelay::Party& ModuleRelay::admit(Peer peer, Name name, uint32_t timeout_ms) {
  validate_name("job", name.first);
  validate_name("remote module", name.second);
  expect(peer < kFirstLocalPeer && !parties_.contains(peer) && timeout_ms >= limits::kMinTimeoutMs,
         "a connection asks for a remote module wrongly");
  return parties_[peer] = {std::move(name), std::chrono::milliseconds(timeout_ms), server_.now};
}

void ModuleRelay::on_offer(Peer from, const msg::Offer& offer) {
  const Name name(offer.job, offer.name);
  if (hosts_.contains(name)) {
    throw UsageError(fmt::format("job {} already has a host of {}. Give each module its own name.",
                                 quote(offer.job), quote(offer.name)));
  }
  admit(from, name, offer.timeout_ms);
  hosts_[name] = from;
  for (auto& [peer, party] : parties_) {
    if (party.seeking_as && party.name.first == offer.job) answer_seeker(peer, party);
  }
}

void ModuleRelay::answer_seeker(Peer peer, Party& caller) {
  if (const auto host = hosts_.find(caller.name); host != hosts_.end()) {
    const msg::Paired paired{.pair = ++pairs_,
                             .process = std::exchange(caller.seeking_as, {}).value_or("")};
    for (const auto& [end, other] : {std::pair(peer, host->second), {host->second, peer}}) {
      parties_.at(end).others[paired.pair] = other;
      parties_.at(end).held[paired.pair] = std::make_shared<std::atomic<uint64_t>>();
      send(end, paired);
    }
    return;
  }
  constexpr size_t kLongestList = 500;
  std::string others;
  for (auto host = hosts_.lower_bound({caller.name.first, ""});
       host != hosts_.end() && host->first.first == caller.name.first; ++host) {
    if (others.size() < kLongestList)
      others += (others.empty() ? "" : ", ") + quote(host->first.second);
  }
  send(peer, msg::Absent{.others = others});
}

// Credit keeps an honest sender to its window. What the server holds is counted where it is freed,
// so no word of the other end's can raise it.
void ModuleRelay::pass_on(Party& sender, const msg::Relay& relay, Bytes piece) {
  const auto other = sender.others.find(relay.pair);
  if (other == sender.others.end()) return;  // The sender has been told that the pair is over.
  const auto held = sender.held.at(relay.pair);
  const uint64_t cost = relay::cost(piece.size());
  expect(!piece.empty() && piece.size() <= relay::kSharedPieceBytes &&
             *held + cost <= 2 * relay::kWindow,
         "a peer sends to a remote module or its caller without credit");
  if (piece.size() >= kSmallestShmRef && server_.shares_memory_with(other->second)) {
    std::optional<BytePool>& pool = parties_.at(other->second).pool;
    const Bytes copy =
        relay::take_block(pool ? *pool : pool.emplace(server_.outbound_pool()), piece.size());
    std::memcpy(copy.data(), piece.data(), piece.size());
    piece = copy;
  }
  *held += cost;
  const std::shared_ptr<void> receipt(piece.data(), [piece, held, cost](void*) { *held -= cost; });
  send(other->second, relay, Bytes(receipt, piece.data(), piece.size()));
}

void ModuleRelay::unpair(Peer peer, uint64_t pair, const std::string& trouble) {
  const auto other = parties_.at(peer).others.find(pair);
  if (other == parties_.at(peer).others.end()) return;
  for (const Peer end : std::array{other->second, peer}) {
    parties_.at(end).others.erase(pair);
    parties_.at(end).held.erase(pair);
    if (end != peer || trouble.empty()) send(end, msg::Unpaired{.pair = pair, .trouble = trouble});
  }
}

void ModuleRelay::on_peer_lost(Peer peer, const std::string& what) {
  const auto lost = parties_.find(peer);
  if (lost == parties_.end()) return;
  const Party& party = lost->second;
  while (!party.others.empty()) unpair(peer, party.others.begin()->first, what);
  if (const auto host = hosts_.find(party.name); host != hosts_.end() && host->second == peer)
    hosts_.erase(host);
  parties_.erase(lost);
}

Time ModuleRelay::on_tick() {
  Time next = Time::max();
  std::vector<std::pair<Peer, Duration>> silent;
  for (const auto& [peer, party] : parties_) {
    next = std::min(next, server_.now + heartbeat_interval(party.timeout));
    if (server_.now - party.last_heard > party.timeout) {
      silent.emplace_back(peer, party.timeout);
    } else {
      send(peer, msg::Heartbeat{});
    }
  }
  for (const auto& [peer, timeout] : silent) {
    const std::string what =
        fmt::format("has been silent for {}. It is stopped or cut off.", format_duration(timeout));
    send(peer, to_failure(PeerLostError("a server gave up this process, which " + what)));
    on_peer_lost(peer, what);
  }
  return next;
}

}  // namespace shardstep
