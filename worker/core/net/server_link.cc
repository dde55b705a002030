#include "worker/core/net/server_link.h"

#include <algorithm>

namespace shardstep {

ServerLink::ServerLink(zmq::context_t& context, const Settings& settings, size_t index,
                       const Address& server, std::shared_ptr<SharedBudget> budget)
    : context_(context), settings_(settings), index_(index), pool_(std::move(budget)) {
  links_.emplace_back(context, server, settings.access);
}

void ServerLink::add_poll_items(std::vector<zmq::pollitem_t>& items) {
  first_item_ = items.size();
  for (ReconnectingSocket& link : links_) link.add_poll_items(items);
}

void ServerLink::read(std::span<const zmq::pollitem_t> items, LinkListener& user) {
  if (!std::exchange(has_been_read_, true) && links_.front().endpoint().host.empty())
    user.on_disconnected(index_, kLookupIsPending, Clock::now());
  items = items.subspan(first_item_);
  for (ReconnectingSocket& link : links_) {
    const bool has_messages = ReconnectingSocket::has_messages(items);
    const bool has_news = ReconnectingSocket::has_news(items);
    items = items.subspan(ReconnectingSocket::kPollItems);
    // Messages come before news of the connection's end, so that the first cause is reported.
    if ((has_messages || has_news) && read_messages(link, user) && has_news) read_news(link, user);
  }
}

bool ServerLink::read_messages(ReconnectingSocket& link, LinkListener& user) {
  constexpr int kBeforeOthersHaveATurn = 64;
  for (int i = 0; i < kBeforeOthersHaveATurn; ++i) {
    auto frames = receive(link.socket(), false);
    if (!frames) return true;
    try {
      Message message = std::move(*frames).decode();
      if (const auto* welcome = message.as<msg::Welcome>()) shm_listener_ = welcome->shm_listener;
      if (!message.channel_header() || !channel_) {
        user.on_message(index_, std::move(message), Clock::now());
        continue;
      }
      channel_->arrive(std::move(message));
      while (auto next = channel_->next()) user.on_message(index_, std::move(*next), Clock::now());
    } catch (const ProtocolError& error) {
      user.on_bad_message(index_, error, Clock::now());
    } catch (const UnavailableError& error) {
      user.abort(error, Clock::now());
    }
  }
  return false;
}

void ServerLink::read_news(ReconnectingSocket& link, LinkListener& user) const {
  while (const auto news = link.next_news()) {
    if (news == ReconnectingSocket::News::kConnected) {
      user.on_connected(index_);
    } else if (const auto refusal = link.refusal(*news)) {
      user.abort(*refusal, Clock::now());
    } else {
      user.on_disconnected(index_, describe(*news), Clock::now());
    }
  }
}

void ServerLink::open_channel() {
  const uint64_t id = random_id();
  auto shm_link = settings_.shared_memory > 0 ? ShmLink::knock(shm_listener_, id) : nullptr;
  const size_t connections = shm_link ? 1 : settings_.connections;
  if (!shm_link && connections == 1) return;
  const Channel& channel = channel_.emplace(id, std::move(shm_link));
  while (links_.size() < connections) {
    // By number, since the name may lead elsewhere by now.
    links_.emplace_back(context_, links_.front().endpoint(), settings_.access)
        .send(channel.probe());
  }
}

void ServerLink::send(Message message) {
  using enum wire::Body;
  const wire::Body type = message.type();
  if ((type == Open || type == Offer || type == Seek) && !channel_) open_channel();
  size_t connection = 0;
  if (channel_) {
    const Bytes& payload = message.payload();
    // One copy here, for what was not packed there in the first place, saves the two of TCP.
    if (channel_->shares() && (type == Push || type == Reduce) &&
        payload.size() >= kSmallestShmRef && !pool_.has(payload)) {
      Bytes shared = type == Push ? pool_.take(payload.size()) : pool_.take_rounded(payload.size());
      std::copy_n(payload.data(), payload.size(), shared.data());
      message.exchange_payload(std::move(shared));
    }
    connection = channel_->dispatch(message, links_.size());
  }
  links_[connection].send(std::move(message));
}

}  // namespace shardstep
