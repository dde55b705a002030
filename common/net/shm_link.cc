#include "common/net/shm_link.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <mutex>

#include <fmt/format.h>

#include "common/base/text.h"

namespace shardstep {
namespace {

constexpr std::string_view kShmListenerPrefix = "shardstep-";
constexpr int kPacketSocket = SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC;
constexpr size_t kMostShmRefs = size_t{1} << 20U;
constexpr size_t kMostSegments = 4096;

/// Calls bind() or connect() with an abstract name.
template <typename Call>
bool at_shm_listener(Call call, const Descriptor& socket, const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t length = name.copy(&address.sun_path[1], sizeof address.sun_path - 1);
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address),
              offsetof(sockaddr_un, sun_path) + 1 + length) == 0;
}

bool is_same_user(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

/// A segment's number, and room for its descriptor.
struct SegmentPacket {
  uint64_t number = 0;
  iovec data{&number, sizeof number};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &data,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = CMSG_LEN(sizeof(int))};
};

bool send_segment(const Descriptor& socket, const SharedSegment& segment) {
  SegmentPacket packet{segment.number()};
  cmsghdr& rights = *CMSG_FIRSTHDR(&packet.header);
  rights.cmsg_len = CMSG_LEN(sizeof(int));
  rights.cmsg_level = SOL_SOCKET;
  rights.cmsg_type = SCM_RIGHTS;
  const int fd = segment.fd();
  std::memcpy(CMSG_DATA(&rights), &fd, sizeof fd);
  return sendmsg(socket.get(), &packet.header, MSG_NOSIGNAL) > 0;
}

}  // namespace

struct ShmLink::Counter {
  Descriptor socket;
  std::mutex mutex;
  std::vector<uint64_t> returns;
};

std::shared_ptr<ShmLink> ShmLink::knock(const std::string& shm_listener, uint64_t channel) {
  const int made =
      shm_listener.starts_with(kShmListenerPrefix) ? socket(AF_UNIX, kPacketSocket, 0) : -1;
  if (made < 0) return nullptr;
  Descriptor caller(made, "make a socket");
  keep_from_forked_children(made);
  if (!at_shm_listener(connect, caller, shm_listener) || !is_same_user(caller) ||
      ::send(made, &channel, sizeof channel, MSG_NOSIGNAL) < 0) {
    return nullptr;
  }
  return std::make_shared<ShmLink>(std::move(caller));
}

ShmLink::ShmLink(Descriptor socket) : counter_(std::make_shared<Counter>()) {
  counter_->socket = std::move(socket);
}

std::optional<uint64_t> ShmLink::channel() {
  if (uint64_t id = 0; !channel_ && recv(counter_->socket.get(), &id, sizeof id, 0) == sizeof id) {
    channel_ = id;
  }
  return channel_;
}

bool ShmLink::is_closed() const {
  pollfd item{counter_->socket.get()};
  return ::poll(&item, 1, 0) > 0;
}

std::optional<wire::ShmRef> ShmLink::lend(const Bytes& block) {
  const auto segment = SharedSegment::holding(block.data());
  if (!segment || lent_.size() >= kMostShmRefs) return std::nullopt;
  if (!segments_sent_.contains(segment->number())) {
    if (!send_segment(counter_->socket, *segment)) return std::nullopt;
    segments_sent_.insert(segment->number());
  }
  lent_[++shm_refs_] = block;
  return wire::ShmRef(shm_refs_, segment->number(), block.data() - segment->memory().data(),
                      block.size());
}

int ShmLink::fd() const { return counter_->socket.get(); }

bool ShmLink::send(const Bytes& packet) const {
  return ::send(fd(), packet.data(), packet.size(), MSG_NOSIGNAL) > 0;
}

ShmLink::Status ShmLink::receive(Bytes& packet) {
  for (;;) {
    SegmentPacket segment;
    segment.data = {packet.data(), packet.size()};
    const ssize_t size = recvmsg(fd(), &segment.header, MSG_CMSG_CLOEXEC);
    // A peer that closes with packets unread causes one reset, ahead of what it had sent.
    if (size < 0 && errno == ECONNRESET) continue;
    if (size <= 0) return size == 0 ? Status::kClosed : Status::kWouldBlock;
    const cmsghdr* rights = CMSG_FIRSTHDR(&segment.header);
    if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS) {
      if ((segment.header.msg_flags & MSG_CTRUNC) != 0)
        throw UnavailableError("cannot take a peer's shared memory: too many files are open.");
      packet = packet.slice(0, size);
      return Status::kDone;
    }
    int descriptor = -1;
    std::memcpy(&descriptor, CMSG_DATA(rights), sizeof descriptor);
    const Descriptor file(descriptor, "take shared memory");
    expect(segments_received_.size() < kMostSegments && size == sizeof segment.number,
           "a peer shares too many segments");
    segments_received_[*packet.at<uint64_t>()] = SharedSegment::open(file);
  }
}

// A segment is sent before the message that names it, so it is here by then.
void ShmLink::receive_segments() {
  Bytes room = Bytes::allocate(sizeof(uint64_t));
  expect(receive(room) != Status::kDone, "a peer sent something that is no shared memory");
}

Bytes ShmLink::borrow(const wire::ShmRef& shm_ref) {
  if (!segments_received_.contains(shm_ref.segment())) receive_segments();
  const auto found = segments_received_.find(shm_ref.segment());
  expect(found != segments_received_.end(), "a payload is in shared memory that was not shared");
  const std::span<std::byte> memory = found->second->memory();
  expect(shm_ref.offset() % alignof(uint64_t) == 0 && shm_ref.offset() <= memory.size() &&
             shm_ref.size() <= memory.size() - shm_ref.offset(),
         "a payload is outside its shared memory");
  std::byte* data = memory.data() + shm_ref.offset();
  const auto give_back = [counter = counter_, segment = found->second,
                          number = shm_ref.number()](void*) {
    const std::lock_guard lock(counter->mutex);
    counter->returns.push_back(number);
  };
  return {std::shared_ptr<void>(data, give_back), data, shm_ref.size()};
}

std::vector<uint64_t> ShmLink::take_returns() {
  const std::lock_guard lock(counter_->mutex);
  return std::exchange(counter_->returns, {});
}

std::string ShmListener::name_for(uint64_t number) {
  return fmt::format("{}{:016x}", kShmListenerPrefix, number);
}

ShmListener::ShmListener(std::string name)
    : name_(std::move(name)), socket_(socket(AF_UNIX, kPacketSocket, 0), "make a Unix socket") {
  if (!at_shm_listener(bind, socket_, name_) || ::listen(fd(), SOMAXCONN) != 0) {
    throw UnavailableError(fmt::format("cannot listen on a Unix socket: {}.", errno_text()));
  }
}

std::shared_ptr<ShmLink> ShmListener::accept() const {
  for (int taken = 0;
       (taken = accept4(fd(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)) >= 0;) {
    Descriptor caller(taken, "accept a connection");
    if (is_same_user(caller)) return std::make_shared<ShmLink>(std::move(caller));
  }
  return nullptr;
}

}  // namespace shardstep
