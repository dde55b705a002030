#include "common/net/channel.h"

namespace shardstep {
namespace {

/// Only values are lent. What is checked before it is used, as ids are, must not change after.
bool may_be_lent(const Message& message) {
  return message.type() == wire::Body::Push || message.type() == wire::Body::Data ||
         message.type() == wire::Body::Relay;
}

}  // namespace

size_t Channel::dispatch(Message& message, size_t connections) {
  auto& carriage = message.carriage() = std::make_unique<wire::CarriageT>();
  carriage->channel = id_;
  carriage->sequence = ++dispatched_;
  carriage->shares = hatch_ != nullptr;
  if (hatch_) carriage->returned = hatch_->take_returns();
  if (shares() && may_be_lent(message) && message.payload().size() >= kSmallestLoan) {
    if (const auto loan = hatch_->lend(message.payload())) {
      carriage->loan = *loan;
      message.exchange_payload({});
    }
  }
  return message.payload().empty() ? 0 : payloads_++ % connections;
}

Message Channel::probe() const {
  Message message({}, msg::Heartbeat{});
  message.carriage() = std::make_unique<wire::CarriageT>();
  message.carriage()->channel = id_;
  return message;
}

void Channel::arrive(Message message) {
  constexpr uint64_t kFurthestAhead = uint64_t{1} << 20U;
  const uint64_t sequence = message.carriage()->sequence;
  if (sequence == 0) return;
  expect(message.carriage()->channel == id_ && sequence > delivered_ &&
             sequence - delivered_ <= kFurthestAhead &&
             early_.emplace(sequence, std::move(message)).second,
         "a message is out of sequence");
}

std::optional<Message> Channel::next() {
  auto entry = early_.extract(delivered_ + 1);
  if (!entry) return std::nullopt;
  ++delivered_;
  Message& message = entry.mapped();
  const auto carriage = std::exchange(message.carriage(), nullptr);
  peer_shares_ = carriage->shares;
  if (carriage->loan.number() != 0) {
    expect(hatch_ && may_be_lent(message), "a payload is in shared memory that was not shared");
    message.exchange_payload(hatch_->borrow(carriage->loan));
  }
  for (const uint64_t loan : carriage->returned) {
    if (hatch_) hatch_->take_back(loan);
  }
  return std::move(message);
}

}  // namespace shardstep
