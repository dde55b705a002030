#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <unordered_map>
#include <vector>

#include "server/protocol/effects.h"

namespace shardstep {

/// Which connection holds each numbered seat of a job: its ranks, or its shards.
class PeerTable {
 public:
  explicit PeerTable(uint32_t seats) : size_(seats) {}
  /// An open job never gives out a seat twice. Only shards have seats for `hosts`.
  static PeerTable for_workers(const JobSpec& spec, size_t hosts = 0) {
    return PeerTable(is_open(spec) ? UINT32_MAX : spec.world_size + static_cast<uint32_t>(hosts));
  }

  /// Throws ProtocolError unless the seat exists and is free and the peer has no other.
  void seat(uint32_t seat, Peer peer) {
    expect(seat < size_ && !at(seat) && !seat_of(peer), "a seat is claimed wrongly");
    peers_[seat] = peer;
    seats_[peer] = seat;
  }

  void vacate(uint32_t seat) {
    if (const auto entry = peers_.extract(seat)) seats_.erase(entry.mapped());
  }

  std::optional<uint32_t> seat_of(Peer peer) const {
    const auto found = seats_.find(peer);
    return found == seats_.end() ? std::nullopt : std::optional(found->second);
  }

  std::optional<Peer> at(uint32_t seat) const {
    const auto found = peers_.find(seat);
    return found == peers_.end() ? std::nullopt : std::optional(found->second);
  }

  size_t seated() const { return seats_.size(); }
  const std::map<uint32_t, Peer>& by_seat() const { return peers_; }

  std::vector<Peer> peers() const {
    std::vector<Peer> peers;
    peers.reserve(peers_.size());
    for (const auto& [seat, peer] : peers_) peers.push_back(peer);
    return peers;
  }

  std::vector<uint32_t> empty_seats() const {
    std::vector<uint32_t> seats;
    for (uint32_t seat = 0; seat < size_; ++seat) {
      if (!at(seat)) seats.push_back(seat);
    }
    return seats;
  }

 private:
  uint32_t size_;
  std::map<uint32_t, Peer> peers_;
  std::unordered_map<Peer, uint32_t> seats_;
};

}  // namespace shardstep
