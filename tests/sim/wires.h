#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include "common/wire/message.h"
#include "tests/sim/plan.h"
#include "tests/sim/timeline.h"

namespace shardstep::sim {

/// What can befall a process as a whole.
struct Machine {
  Time paused_until;
  Time cut_off_until;
  /// Until then it reaches no machine of the other side. Side 0 reaches both.
  Time partitioned_until;
  int side = 0;

  bool is_apart_from(const Machine& other, Time now) const {
    return side * other.side < 0 && std::min(partitioned_until, other.partitioned_until) > now;
  }
};

/// One end of a connection. Like TCP it keeps order, and loses messages only by breaking.
struct Socket {
  /// A message, encoded. One without a header stands for the end of the connection.
  struct Packet {
    Bytes header;
    Bytes payload;
  };

  std::shared_ptr<Machine> machine;
  /// Null once this end is closed.
  std::function<void(std::optional<Message>)> receive;
  std::weak_ptr<Socket> other;
  std::deque<Packet> incoming;
  Time last_arrival;
  bool broken = false;
  bool is_backup = false;
};

/// The network. Besides delaying and repeating messages, it makes every stale one do harm unless it
/// is ignored: a push under an old attempt, or from an old epoch, has a ruined payload.
class Wires {
 public:
  Wires(Timeline& timeline, const Plan& plan) : timeline_(timeline), plan_(plan) {}

  void join(const std::shared_ptr<Socket>& a, const std::shared_ptr<Socket>& b);
  void send(Socket& from, const Message& message);
  /// What it has sent still arrives.
  void close(Socket& end);
  /// Some of what it has sent is lost with it.
  void reset(Socket& end);
  /// Breaks one connection, and loses some of what is on its way.
  void break_one();

  /// Not counting heartbeats.
  uint64_t messages() const { return messages_; }

 private:
  void queue(const std::shared_ptr<Socket>& to, Socket::Packet packet);
  void deliver(const std::shared_ptr<Socket>& to);
  void plant_bug(Message& message);
  /// For Bug::kAnswerBeforeBackup. Returns false if the message is to be lost.
  bool answer_for_backup(Socket& to, const Message& message);
  void spoil_if_stale(Message& message);
  void send_ghost(const std::shared_ptr<Socket>& to, Message& live);

  Timeline& timeline_;
  const Plan& plan_;
  std::vector<std::weak_ptr<Socket>> sockets_;
  /// By epoch, round and slot.
  std::map<std::tuple<Epoch, uint64_t, uint32_t>, uint32_t> newest_attempts_;
  std::vector<Epoch> epochs_;
  /// For Bug::kLatePushIsFresh, by chunk: the last quantised push, and its round.
  std::map<uint32_t, std::pair<uint64_t, Bytes>> last_pushes_;
  uint64_t messages_ = 0;
};

}  // namespace shardstep::sim
