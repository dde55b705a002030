#pragma once

#include <cstdint>
#include <optional>
#include <unordered_map>
#include <vector>

#include "server/effects.h"

namespace shardstep {

/// Which connection holds each numbered seat of a job: its ranks, or its shards.
class Roster {
 public:
  explicit Roster(size_t seats) : peers_(seats) {}

  /// Throws ProtocolError unless the seat exists and is free and the peer has no other.
  void seat(uint32_t seat, Peer peer) {
    expect(seat < peers_.size() && !peers_[seat] && !seat_of(peer), "a seat is claimed wrongly");
    peers_[seat] = peer;
    seats_[peer] = seat;
  }

  void vacate(uint32_t seat) {
    if (const auto peer = std::exchange(peers_[seat], std::nullopt)) seats_.erase(*peer);
  }

  std::optional<uint32_t> seat_of(Peer peer) const {
    const auto found = seats_.find(peer);
    return found == seats_.end() ? std::nullopt : std::optional(found->second);
  }

  std::optional<Peer> at(uint32_t seat) const { return peers_[seat]; }
  size_t seated() const { return seats_.size(); }
  bool full() const { return seats_.size() == peers_.size(); }

  std::vector<Peer> peers() const {
    std::vector<Peer> peers;
    for (const auto& peer : peers_) {
      if (peer) peers.push_back(*peer);
    }
    return peers;
  }

  std::vector<uint32_t> empty_seats() const {
    std::vector<uint32_t> seats;
    for (uint32_t seat = 0; seat < peers_.size(); ++seat) {
      if (!peers_[seat]) seats.push_back(seat);
    }
    return seats;
  }

 private:
  std::vector<std::optional<Peer>> peers_;
  std::unordered_map<Peer, uint32_t> seats_;
};

}  // namespace shardstep
