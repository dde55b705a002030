#include "worker/core/host/host_links.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>

#include <fmt/format.h>
#include <xxhash.h>

#include "common/base/arithmetic.h"
#include "common/net/transport.h"

namespace shardstep {
namespace {

constexpr std::chrono::seconds kLinger(5);

/// What precedes a message's header and payload.
struct Sizes {
  uint64_t header = 0;
  uint64_t payload = 0;

  uint64_t payload_offset() const { return round_up(sizeof(Sizes) + header, sizeof(Sizes)); }
  uint64_t total() const { return payload_offset() + payload; }
};

Bytes serialize(const Message& message) {
  const Bytes header = message.encode_header();
  const Sizes sizes{header.size(), message.payload().size()};
  Bytes whole = Bytes::allocate(sizes.total());
  std::fill_n(whole.data(), sizes.payload_offset(), std::byte());
  std::memcpy(whole.data(), &sizes, sizeof sizes);
  std::copy_n(header.data(), sizes.header, whole.data() + sizeof sizes);
  std::copy_n(message.payload().data(), sizes.payload, whole.data() + sizes.payload_offset());
  return whole;
}

std::string listener_name(Epoch epoch, uint32_t rank) {
  return fmt::format("{}-{}", ShmListener::name_for(static_cast<uint64_t>(epoch)), rank);
}

}  // namespace

uint64_t host_id() try {
  const ShmListener probe;
  std::string boot;
  struct stat network {};
  if (!(std::ifstream("/proc/sys/kernel/random/boot_id") >> boot) ||
      stat("/proc/thread-self/ns/net", &network) != 0) {
    return 0;
  }
  const std::string all = fmt::format("{} {} {} {}", boot, network.st_ino, geteuid(),
                                      environment("GROUP_RANK").value_or(""));
  return XXH3_64bits(all.data(), all.size()) | 1U;
} catch (const UnavailableError&) {
  return 0;
}

HostLinks::HostLinks(Epoch epoch, uint32_t rank, std::shared_ptr<SharedBudget> budget)
    : epoch_(epoch), rank_(rank), listener_(listener_name(epoch, rank)), pool_(std::move(budget)) {}

HostLinks::~HostLinks() {
  const auto has_more = [](const auto& entry) {
    return entry.second.socket && !entry.second.leaving.empty();
  };
  try {
    for (const Time end = Clock::now() + kLinger;
         std::any_of(links_.begin(), links_.end(), has_more) && Clock::now() < end;) {
      std::vector<zmq::pollitem_t> items;
      add_poll_items(items);
      poll(items, end);
      read(items, [](uint32_t, const std::optional<Message>&) {});
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the job is over anyway.
  }
}

void HostLinks::connect(const HostGroup& host, const Deliver& deliver) {
  if (std::exchange(is_connected_, true)) return;
  for (uint32_t other = rank_ + 1; other < host.end(); ++other) links_[other];
  for (uint32_t other = host.first; other < rank_; ++other) {
    auto socket = ShmLink::knock(listener_name(epoch_, other), rank_);
    socket ? open(other, std::move(socket)) : deliver(other, std::nullopt);
  }
}

void HostLinks::open(uint32_t rank, std::shared_ptr<ShmLink> socket) {
  keep_from_forked_children(socket->fd());
  Link& link = links_[rank];
  link.socket = socket;
  link.channel.emplace(0, std::move(socket));
  // A channel lends only once it has heard from the other end.
  link.unsent.emplace_front(epoch_, msg::Heartbeat{});
  flush(link);
}

void HostLinks::accept() {
  while (auto caller = listener_.accept()) callers_.push_back(std::move(caller));
  std::erase_if(callers_, [&](const std::shared_ptr<ShmLink>& caller) {
    const std::optional<uint64_t> rank = caller->channel();
    const auto link = rank ? links_.find(static_cast<uint32_t>(*rank)) : links_.end();
    if (link != links_.end() && !link->second.socket) open(link->first, caller);
    return rank || caller->is_closed();
  });
}

void HostLinks::add_poll_items(std::vector<zmq::pollitem_t>& items) {
  bool awaits_callers = false;
  for (auto& [rank, link] : links_) {
    awaits_callers = awaits_callers || !link.socket;
    if (!link.socket) continue;
    link.item = items.size();
    const short events = link.leaving.empty() ? ZMQ_POLLIN : ZMQ_POLLIN | ZMQ_POLLOUT;
    items.push_back({nullptr, link.socket->fd(), events});
  }
  if (!awaits_callers) return;
  items.push_back({nullptr, listener_.fd(), ZMQ_POLLIN});
  for (const auto& caller : callers_) items.push_back({nullptr, caller->fd(), ZMQ_POLLIN});
}

void HostLinks::read(std::span<const zmq::pollitem_t> items, const Deliver& deliver) {
  bool awaits_callers = false;
  for (auto entry = links_.begin(); entry != links_.end();) {
    auto& [rank, link] = *entry;
    awaits_callers = awaits_callers || !link.socket;
    if (!link.item || items[*link.item].revents == 0 || read(rank, link, deliver)) {
      ++entry;
      continue;
    }
    deliver(rank, std::nullopt);
    entry = links_.erase(entry);
  }
  if (awaits_callers) accept();
}

bool HostLinks::read(uint32_t rank, Link& link, const Deliver& deliver) {
  flush(link);
  for (Bytes packet = room_;; packet = room_) {
    const ShmLink::Status status = link.socket->receive(packet);
    if (status != ShmLink::Status::kDone) return status == ShmLink::Status::kWouldBlock;
    if (link.arriving.empty()) {
      const Sizes sizes = *packet.at<Sizes>();
      expect(packet.size() >= sizeof sizes &&
                 std::max(sizes.header, sizes.payload) <= limits::kFrameBytes,
             "a message is too large");
      link.arriving = Bytes::allocate(sizes.total());
    }
    expect(packet.size() <= link.arriving.size() - link.arrived, "a message is too large");
    std::copy_n(packet.data(), packet.size(), link.arriving.data() + link.arrived);
    link.arrived += packet.size();
    if (link.arrived < link.arriving.size()) continue;

    link.arrived = 0;
    const Bytes whole = std::exchange(link.arriving, {});
    const Sizes sizes = *whole.at<Sizes>();
    Message message = Message::decode(whole.slice(sizeof sizes, sizes.header),
                                      whole.slice(sizes.payload_offset(), sizes.payload));
    expect(message.channel_header() != nullptr, "a message is out of sequence");
    Channel& channel = link.channel.value();
    channel.arrive(std::move(message));
    while (auto next = channel.next()) {
      if (next->type() != wire::Body::Heartbeat) deliver(rank, std::move(next));
    }
  }
}

void HostLinks::send(std::vector<std::pair<uint32_t, Message>> messages) {
  // What goes to several ranks is copied only once.
  Bytes source;
  Bytes shared;
  for (auto& [rank, message] : messages) {
    const auto link = links_.find(rank);
    if (link == links_.end()) continue;
    if (const Bytes& payload = message.payload(); payload.size() >= kSmallestShmRef) {
      if (payload.data() != source.data() || payload.size() != source.size()) {
        source = payload;
        shared = pool_.take_rounded(source.size());
        std::copy_n(source.data(), source.size(), shared.data());
      }
      message.exchange_payload(shared);
    }
    link->second.unsent.push_back(std::move(message));
    flush(link->second);
  }
}

void HostLinks::flush(Link& link) {
  while (link.channel && (!link.leaving.empty() || !link.unsent.empty())) {
    if (link.leaving.empty()) {
      link.channel->dispatch(link.unsent.front(), 1);
      link.leaving = serialize(link.unsent.front());
      link.unsent.pop_front();
    }
    const size_t size = std::min(link.leaving.size(), ShmLink::kPacketBytes);
    // If the rank has gone, the next read says so.
    if (!link.socket->send(link.leaving.slice(0, size))) return;
    link.leaving = link.leaving.slice(size, link.leaving.size() - size);
  }
}

}  // namespace shardstep
