#include "server/watch/http_listener.h"

#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include <fmt/format.h>

#include "common/text.h"
#include "shardstep/error.h"

namespace shardstep {
namespace {

constexpr size_t kMostHttpConnections = 128;
constexpr size_t kLongestHead = 16 << 10;
constexpr int kResponders = 2;
constexpr std::chrono::seconds kTimeToAsk(5);
constexpr std::chrono::seconds kTimeToAnswer(30);
constexpr std::chrono::seconds kTimeToClose(1);
constexpr std::string_view kHeadTooLong =
    "HTTP/1.1 431 Request Header Fields Too Large\r\n"
    "Connection: close\r\nContent-Length: 0\r\n\r\n";

bool may_retry() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

HttpListener::HttpListener(const Address& address) : address_(address) {
  const auto failure = [&](std::string_view why) {
    return UnavailableError(
        fmt::format("cannot serve HTTP on {}: {}. Give --http another address or port.",
                    printable(address.str()), why));
  };
  const addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int code =
      getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &found);
  if (code != 0) throw failure(gai_strerror(code));
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  // A name such as localhost stands for its IPv4 address, if it has one.
  const addrinfo* chosen = found;
  while (chosen != nullptr && chosen->ai_family != AF_INET) chosen = chosen->ai_next;
  if (chosen == nullptr) chosen = found;

  socket_ = Descriptor(socket(chosen->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0),
                       "a socket for HTTP");
  const int on = 1;
  socklen_t size = chosen->ai_addrlen;
  if (setsockopt(socket_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) != 0 ||
      bind(socket_.get(), chosen->ai_addr, size) != 0 || listen(socket_.get(), SOMAXCONN) != 0 ||
      getsockname(socket_.get(), chosen->ai_addr, &size) != 0) {
    throw failure(errno == EADDRINUSE ? fmt::format("port {} is taken", address.port)
                                      : errno_text());
  }
  if (chosen->ai_family == AF_INET) {
    const auto* bound = reinterpret_cast<const sockaddr_in*>(chosen->ai_addr);
    address_.port = ntohs(bound->sin_port);
    loopback_ = ntohl(bound->sin_addr.s_addr) >> 24U == IN_LOOPBACKNET;
  } else {
    const auto* bound = reinterpret_cast<const sockaddr_in6*>(chosen->ai_addr);
    address_.port = ntohs(bound->sin6_port);
    loopback_ = IN6_IS_ADDR_LOOPBACK(&bound->sin6_addr);
  }
}

HttpListener::~HttpListener() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  work_.notify_all();
  doorbell_.ring();
  for (std::thread& thread : threads_) thread.join();
}

void HttpListener::serve(Responder responder) {
  responder_ = std::move(responder);
  threads_.emplace_back([this] { move_bytes(); });
  for (int i = 0; i < kResponders; ++i) threads_.emplace_back([this] { answer_requests(); });
}

void HttpListener::move_bytes() {
  using Stage = Connection::Stage;
  while (collect_responses()) {
    const bool accepting = Clock::now() >= accept_after_;
    Time wake = accepting ? Time::max() : accept_after_;
    std::vector<pollfd> items = {{.fd = doorbell_.fd(), .events = POLLIN},
                                 {.fd = accepting ? socket_.get() : -1, .events = POLLIN}};
    for (const Connection& connection : connections_) {
      pollfd& item = items.emplace_back(pollfd{.fd = connection.socket.get(), .events = POLLIN});
      if (connection.stage == Stage::kAnswering) item.events = 0;
      if (connection.stage == Stage::kWriting) item.events = POLLOUT;
      wake = std::min(wake, connection.deadline);
    }
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(wake - Clock::now()).count();
    ::poll(items.data(), items.size(),
           wake == Time::max() ? -1 : static_cast<int>(std::max<int64_t>(left, 0)));

    if (items[0].revents != 0) doorbell_.clear();
    auto item = items.begin() + 2;
    for (auto connection = connections_.begin(); connection != connections_.end(); ++item) {
      const bool open =
          (item->revents == 0 || advance(*connection)) && Clock::now() < connection->deadline;
      connection = open ? std::next(connection) : connections_.erase(connection);
    }
    if (items[1].revents != 0) accept_connections();
  }
  connections_.clear();
}

bool HttpListener::collect_responses() {
  const std::lock_guard lock(mutex_);
  for (Connection& connection : connections_) {
    if (!connection.exchange || !connection.exchange->response) continue;
    connection.bytes = std::move(*connection.exchange->response);
    connection.exchange.reset();
    connection.stage = Connection::Stage::kWriting;
  }
  return !stopping_;
}

void HttpListener::accept_connections() {
  // A few at a time, so that a connection is read before newer ones can push it out.
  for (size_t count = 0; count < kMostHttpConnections / 8; ++count) {
    const int fd = accept4(socket_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0) {
      // With no files left the socket stays readable.
      if (!may_retry() && errno != ECONNABORTED) {
        accept_after_ = Clock::now() + std::chrono::milliseconds(100);
      }
      return;
    }
    if (connections_.size() == kMostHttpConnections) {
      const auto idle = std::find_if(connections_.begin(), connections_.end(), [](const auto& c) {
        return c.stage == Connection::Stage::kReading || c.stage == Connection::Stage::kClosing;
      });
      connections_.erase(idle == connections_.end() ? connections_.begin() : idle);
    }
    connections_.push_back(
        {.socket = Descriptor(fd, "an HTTP connection"), .deadline = Clock::now() + kTimeToAsk});
  }
}

bool HttpListener::advance(Connection& connection) {
  using Stage = Connection::Stage;
  const int fd = connection.socket.get();
  std::string& bytes = connection.bytes;
  if (connection.stage == Stage::kAnswering) return false;
  if (connection.stage == Stage::kWriting) {
    const ssize_t count = ::send(fd, bytes.data() + connection.written,
                                 bytes.size() - connection.written, MSG_NOSIGNAL);
    if (count < 0) return may_retry();
    connection.written += count;
    if (connection.written < bytes.size()) return true;
    // To close with input unread would reset the connection, and the response could be lost.
    connection.stage = Stage::kClosing;
    connection.deadline = Clock::now() + kTimeToClose;
    return shutdown(fd, SHUT_WR) == 0;
  }

  std::array<char, 4096> buffer{};
  const ssize_t count = recv(fd, buffer.data(), buffer.size(), 0);
  if (count <= 0) return count < 0 && may_retry();
  if (connection.stage == Stage::kClosing) return true;
  bytes.append(buffer.data(), count);
  if (const size_t end = bytes.find("\r\n\r\n"); end < kLongestHead) {
    connection.exchange = std::make_shared<Exchange>(Exchange{.head = bytes.substr(0, end + 4)});
    connection.stage = Stage::kAnswering;
    connection.deadline = Clock::now() + kTimeToAnswer;
    const std::lock_guard lock(mutex_);
    std::erase_if(queue_, [](const auto& waiting) { return waiting.expired(); });
    queue_.push_back(connection.exchange);
    work_.notify_one();
  } else if (bytes.size() > kLongestHead) {
    bytes = kHeadTooLong;
    connection.stage = Stage::kWriting;
  }
  return true;
}

void HttpListener::answer_requests() {
  std::unique_lock lock(mutex_);
  while (true) {
    work_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    if (stopping_) return;
    const std::shared_ptr<Exchange> exchange = queue_.front().lock();
    queue_.pop_front();
    if (!exchange) continue;
    lock.unlock();
    std::string response = responder_(exchange->head);
    lock.lock();
    exchange->response = std::move(response);
    doorbell_.ring();
  }
}

}  // namespace shardstep
