#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <tuple>

#include "common/wire/message.h"

namespace shardstep::sim {

/// Stands in for HostLinks: what the workers of one host have sent one another, in order.
class HostSockets {
 public:
  /// No message says that the sender has gone.
  void send(Epoch epoch, uint32_t from, uint32_t to, std::optional<Message> message) {
    queues_[{epoch, to, from}].push_back(std::move(message));
    if (const auto bell = bells_.find({epoch, to}); bell != bells_.end()) bell->second(from);
  }

  /// `bell` is rung once for each message, also for those that are waiting already.
  void listen(Epoch epoch, uint32_t rank, const std::function<void(uint32_t from)>& bell) {
    bells_[{epoch, rank}] = bell;
    for (const auto& [key, queue] : queues_) {
      const auto [its_epoch, to, from] = key;
      for (size_t i = 0; its_epoch == epoch && to == rank && i < queue.size(); ++i) bell(from);
    }
  }
  void stop_listening(Epoch epoch, uint32_t rank) { bells_.erase({epoch, rank}); }

  std::optional<Message> receive(Epoch epoch, uint32_t from, uint32_t to) {
    auto& queue = queues_.at({epoch, to, from});
    std::optional<Message> message = std::move(queue.front());
    queue.pop_front();
    return message;
  }

 private:
  std::map<std::tuple<Epoch, uint32_t, uint32_t>, std::deque<std::optional<Message>>> queues_;
  std::map<std::pair<Epoch, uint32_t>, std::function<void(uint32_t)>> bells_;
};

}  // namespace shardstep::sim
