#include "tests/sim/wires.h"

#include <algorithm>

namespace shardstep::sim {
namespace {

using namespace std::chrono_literals;
using wire::Body;

Bytes ruined(size_t size) {
  Bytes payload = Bytes::allocate(size);
  std::fill_n(payload.at<float>(), size / sizeof(float), -4096.0F);
  return payload;
}

/// Those that carry a gradient, or a vote on one.
bool may_repeat(Body type) {
  return type == Body::Push || type == Body::PushRows || type == Body::Apply ||
         type == Body::Commit || type == Body::PartialNorm;
}

}  // namespace

void Wires::join(const std::shared_ptr<Socket>& a, const std::shared_ptr<Socket>& b) {
  a->other = b;
  b->other = a;
  sockets_.push_back(a);
}

void Wires::send(Socket& from, const Message& message) {
  const auto to = from.other.lock();
  if (!to || from.broken) return;
  if (plan_.bug == Bug::kAnswerBeforeBackup && !answer_for_backup(*to, message)) return;
  if (message.type() != Body::Heartbeat) ++messages_;
  const Socket::Packet packet{message.encode_header(),
                              Bytes::copy_of(message.payload().data(), message.payload().size())};
  if (message.type() == Body::Lease || message.type() == Body::Push) {
    Message copy = Message::decode(packet.header, packet.payload);
    if (const auto* lease = copy.as<msg::Lease>(); lease != nullptr && lease->attempt > 0) {
      newest_attempts_[{copy.epoch(), lease->round, lease->slot}] = lease->attempt;
    }
    send_ghost(to, copy);
  }
  queue(to, packet);
  // A primary's rows are not a worker's, and carry no attempt to tell a repeat by.
  const auto* rows = message.as<msg::PushRows>();
  if (rows != nullptr && rows->attempt == 0) return;
  if (plan_.faults > 0 && may_repeat(message.type()) && timeline_.one_in(10)) queue(to, packet);
}

bool Wires::answer_for_backup(Socket& to, const Message& message) {
  const Body type = message.type();
  to.is_backup = to.is_backup || type == Body::Follow;
  if (to.is_backup &&
      (type == Body::Follow || type == Body::Replicate || type == Body::AdoptSnapshot))
    queue(to.other.lock(), {Message(message.epoch(), msg::Replicated()).encode_header()});
  return type != Body::Replicated;
}

// As if a push of an earlier run had been held up until now.
void Wires::send_ghost(const std::shared_ptr<Socket>& to, Message& live) {
  const auto* push = live.as<msg::Push>();
  if (push == nullptr) return;
  if (std::find(epochs_.begin(), epochs_.end(), live.epoch()) == epochs_.end())
    epochs_.push_back(live.epoch());
  if (epochs_.front() == live.epoch() || !timeline_.one_in(4)) return;
  const Message ghost(plan_.bug == Bug::kNoEpochCheck ? live.epoch() : epochs_.front(), *push);
  queue(to, {ghost.encode_header(), ruined(live.payload().size())});
}

void Wires::queue(const std::shared_ptr<Socket>& to, Socket::Packet packet) {
  const Duration delay =
      timeline_.up_to(plan_.faults > 0 && timeline_.one_in(40) ? Duration(30ms) : 500us);
  to->last_arrival = std::max(to->last_arrival, timeline_.now() + delay);
  to->incoming.push_back(std::move(packet));
  timeline_.at(to->last_arrival, [this, to] { deliver(to); });
}

void Wires::deliver(const std::shared_ptr<Socket>& to) {
  if (to->incoming.empty() || !to->receive) return;
  Time when = std::max(to->machine->paused_until, to->machine->cut_off_until);
  if (const auto from = to->other.lock()) {
    when = std::max(when, from->machine->cut_off_until);
    if (to->machine->is_apart_from(*from->machine, timeline_.now()))
      when = std::max(when, to->machine->partitioned_until);
  }
  if (when > timeline_.now()) return timeline_.at(when, [this, to] { deliver(to); });

  const Socket::Packet packet = std::move(to->incoming.front());
  to->incoming.pop_front();
  const auto receive = packet.header.empty() ? std::exchange(to->receive, nullptr) : to->receive;
  if (packet.header.empty()) return receive(std::nullopt);
  Message message = Message::decode(packet.header, packet.payload);
  spoil_if_stale(message);
  plant_bug(message);
  receive(std::move(message));
}

void Wires::spoil_if_stale(Message& message) {
  const auto* push = message.as<msg::Push>();
  if (push == nullptr) return;
  const auto newest = newest_attempts_.find({message.epoch(), push->round, push->slot});
  if (newest == newest_attempts_.end() || push->attempt >= newest->second) return;
  message = Message(message.epoch(), *push, ruined(message.payload().size()));
}

void Wires::plant_bug(Message& message) {
  if (auto* answer = message.as<msg::Polled>(); answer != nullptr && plan_.bug == Bug::kNoFencing) {
    for (msg::ParkedShard& copy : answer->parked) copy.serial = UINT64_MAX;
  }
  if (auto* open = message.as<msg::Open>();
      open != nullptr && plan_.bug == Bug::kNoDuplicateCheck) {
    open->identity += open->seat;
  }
  if (auto* decision = message.as<msg::Decision>();
      decision != nullptr && plan_.bug == Bug::kEarlyRetirement) {
    decision->keep = false;
  }
  if (const auto* push = message.as<msg::Push>();
      push != nullptr && push->codec != Codec::None && plan_.bug == Bug::kLatePushIsFresh) {
    const auto [round, payload] =
        std::exchange(last_pushes_[push->chunk], {push->round, message.payload()});
    if (!payload.empty() && round < push->round) message.exchange_payload(payload);
  }
}

void Wires::close(Socket& end) {
  end.receive = nullptr;
  if (const auto other = end.other.lock(); other && !std::exchange(end.broken, true))
    queue(other, {});
}

void Wires::reset(Socket& end) {
  if (const auto other = end.other.lock(); other && !end.broken)
    other->incoming.resize(timeline_.below(other->incoming.size() + 1));
  close(end);
}

void Wires::break_one() {
  std::erase_if(sockets_, [](const std::weak_ptr<Socket>& each) {
    const auto socket = each.lock();
    return !socket || socket->broken || socket->other.expired();
  });
  if (sockets_.empty()) return;
  const auto one = sockets_[timeline_.below(sockets_.size())].lock();
  for (const auto& end : {one, one->other.lock()}) {
    end->broken = true;
    end->incoming.resize(timeline_.below(end->incoming.size() + 1));
    queue(end, {});
  }
}

}  // namespace shardstep::sim
