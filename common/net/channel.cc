#include "common/net/channel.h"

namespace shardstep {

size_t Channel::dispatch(Message& message, size_t connections) {
  auto& channel_header = message.channel_header() = std::make_unique<wire::ChannelHeaderT>();
  channel_header->channel = id_;
  channel_header->sequence = ++dispatched_;
  channel_header->shares = shm_link_ != nullptr;
  if (shm_link_) channel_header->returned = shm_link_->take_returns();
  if (shares() && message.is(kLendable) && message.payload().size() >= kSmallestShmRef) {
    if (const auto shm_ref = shm_link_->lend(message.payload())) {
      channel_header->shm_ref = *shm_ref;
      message.exchange_payload({});
    }
  }
  return message.payload().empty() ? 0 : payloads_++ % connections;
}

Message Channel::probe() const {
  Message message({}, msg::Heartbeat{});
  message.channel_header() = std::make_unique<wire::ChannelHeaderT>();
  message.channel_header()->channel = id_;
  return message;
}

void Channel::arrive(Message message) {
  constexpr uint64_t kFurthestAhead = uint64_t{1} << 20U;
  const uint64_t sequence = message.channel_header()->sequence;
  if (sequence == 0) return;
  expect(message.channel_header()->channel == id_ && sequence > delivered_ &&
             sequence - delivered_ <= kFurthestAhead &&
             early_.emplace(sequence, std::move(message)).second,
         "a message is out of sequence");
}

std::optional<Message> Channel::next() {
  auto entry = early_.extract(delivered_ + 1);
  if (!entry) return std::nullopt;
  ++delivered_;
  Message& message = entry.mapped();
  const auto channel_header = std::exchange(message.channel_header(), nullptr);
  peer_shares_ = channel_header->shares;
  if (channel_header->shm_ref.number() != 0) {
    expect(shm_link_ && message.is(kLendable), "a payload is in shared memory that was not shared");
    message.exchange_payload(shm_link_->borrow(channel_header->shm_ref));
  }
  for (const uint64_t shm_ref : channel_header->returned) {
    if (shm_link_) shm_link_->take_back(shm_ref);
  }
  return std::move(message);
}

}  // namespace shardstep
