#pragma once

#include <utility>
#include <vector>

#include "common/job/host_group.h"
#include "common/wire/message.h"

namespace shardstep {

/// A worker's place on its host, and the messages that it has for the other ranks there.
struct HostMail {
  template <typename Body>
  void send(uint32_t to, Body body, Bytes payload = {}) {
    outbox.emplace_back(to, Message(Epoch::kNone, std::move(body), std::move(payload)));
  }
  template <typename Body>
  void send_to_others(const Body& body, const Bytes& payload = {}) {
    for (uint32_t other = host.first; other < host.end(); ++other) {
      if (other != rank) send(other, body, payload);
    }
  }

  HostGroup host;
  uint32_t rank = 0;
  std::vector<std::pair<uint32_t, Message>> outbox;
};

}  // namespace shardstep
