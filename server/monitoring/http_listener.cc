#include "server/monitoring/http_listener.h"

#include <algorithm>
#include <list>
#include <sstream>
#include <thread>
#include <utility>

#include <fmt/format.h>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/read_until.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/thread_pool.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/write.hpp>

#include "common/base/text.h"
#include "shardstep/error.h"

namespace shardstep {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;

constexpr size_t kMostHttpConnections = 128;
constexpr size_t kLongestHead = 16 << 10;
constexpr size_t kResponders = 2;
constexpr std::chrono::seconds kTimeToAsk(5);
constexpr std::chrono::seconds kTimeToAnswer(30);
constexpr std::chrono::seconds kTimeToClose(1);
constexpr std::chrono::milliseconds kAcceptRetry(100);

std::string serialize(const HttpResponse& response, bool with_body = true) {
  http::response_header<> head;
  head.result(response.status);
  for (const auto& [name, value] : response.headers) head.set(name, value);
  head.set(http::field::connection, "close");
  head.set(http::field::content_length, std::to_string(response.body.size()));
  std::ostringstream bytes;
  bytes << head;
  if (with_body) bytes << response.body;
  return bytes.str();
}

/// The whole response to the head of a request.
std::string respond(const std::string& head, const HttpListener::Responder& responder) try {
  http::request_parser<http::empty_body> parser;
  parser.header_limit(kLongestHead);
  parser.body_limit(UINT64_MAX);  // A body is never read.
  error_code error;
  parser.put(asio::buffer(head), error);
  if (error || !parser.is_header_done()) return serialize({.status = 400});

  const auto& request = parser.get();
  const std::string target(request.target());
  return serialize(responder({.method = std::string(request.method_string()),
                              .path = target.substr(0, target.find('?')),
                              .host = std::string(request[http::field::host]),
                              .authorization = std::string(request[http::field::authorization])}),
                   request.method() != http::verb::head);
} catch (const std::exception&) {
  return serialize({.status = 500});
}

}  // namespace

/// Once it serves, all of it but the responder belongs to `thread_`.
class HttpListener::Sockets {
 public:
  ~Sockets() {
    io_.stop();
    if (thread_.joinable()) thread_.join();
    responders_.stop();
    responders_.join();
  }

  /// Returns where it listens. Throws boost::system::system_error.
  tcp::endpoint listen(const Address& address) {
    const auto found = tcp::resolver(io_).resolve(address.host, std::to_string(address.port),
                                                  tcp::resolver::numeric_service);
    // A name such as localhost stands for its IPv4 address, if it has one.
    const auto ipv4 = std::find_if(found.begin(), found.end(), [](const auto& entry) {
      return entry.endpoint().address().is_v4();
    });
    acceptor_ = tcp::acceptor(io_, (ipv4 == found.end() ? found.begin() : ipv4)->endpoint());
    return acceptor_.local_endpoint();
  }

  void serve(Responder responder) {
    responder_ = std::move(responder);
    accept();
    thread_ = std::thread([this] { io_.run(); });
  }

 private:
  struct Connection {
    tcp::socket socket;
    asio::steady_timer deadline;
    /// The request, and later the response.
    std::string bytes;
    /// Whether it is owed no response.
    bool idle = true;
  };
  using Handle = std::shared_ptr<Connection>;

  void accept() {
    acceptor_.async_accept([this](error_code error, tcp::socket socket) {
      if (error) {
        // With no files left, trying again at once would spin.
        retry_.expires_after(kAcceptRetry);
        return retry_.async_wait([this](error_code) { accept(); });
      }
      if (connections_.size() == kMostHttpConnections) drop(least_needed());
      read_request(connections_.emplace_back(
          std::make_shared<Connection>(Connection{std::move(socket), asio::steady_timer(io_)})));
      accept();
    });
  }

  Handle least_needed() const {
    const auto idle = std::ranges::find(connections_, true, &Connection::idle);
    return idle == connections_.end() ? connections_.front() : *idle;
  }

  void drop(const Handle& connection) {
    error_code ignored;
    static_cast<void>(connection->socket.close(ignored));
    connection->deadline.cancel();
    connections_.remove(connection);
  }

  void drop_after(const Handle& connection, std::chrono::seconds time) {
    connection->deadline.expires_after(time);
    connection->deadline.async_wait([this, connection](error_code cancelled) {
      if (!cancelled) drop(connection);
    });
  }

  void read_request(const Handle& connection) {
    drop_after(connection, kTimeToAsk);
    const auto answer = [this, connection](error_code error, size_t) {
      const bool too_long = error == asio::error::not_found;
      if (error && !too_long) return drop(connection);
      connection->idle = false;
      drop_after(connection, kTimeToAnswer);
      if (too_long) return write_response(connection, serialize({.status = 431}));
      // The queue must not keep the requests of dropped connections.
      asio::post(responders_, [this, waiting = std::weak_ptr(connection)] {
        if (Handle asked = waiting.lock()) {
          std::string response = respond(asked->bytes, responder_);
          asio::post(io_, [this, asked = std::move(asked), response = std::move(response)] {
            write_response(asked, response);
          });
        }
      });
    };
    asio::async_read_until(connection->socket,
                           asio::dynamic_buffer(connection->bytes, kLongestHead), "\r\n\r\n",
                           answer);
  }

  void write_response(const Handle& connection, const std::string& response) {
    connection->bytes = response;
    const auto finish = [this, connection](error_code error, size_t) {
      if (!error) static_cast<void>(connection->socket.shutdown(tcp::socket::shutdown_send, error));
      if (error) return drop(connection);
      connection->idle = true;
      connection->bytes = std::string(kLongestHead, '\0');
      drop_after(connection, kTimeToClose);
      discard_input(connection);
    };
    asio::async_write(connection->socket, asio::buffer(connection->bytes), finish);
  }

  /// To close with input unread would reset the connection, and the response could be lost.
  void discard_input(const Handle& connection) {
    const auto go_on = [this, connection](error_code error, size_t) {
      if (error) return drop(connection);
      discard_input(connection);
    };
    connection->socket.async_read_some(asio::buffer(connection->bytes), go_on);
  }

  asio::io_context io_;
  tcp::acceptor acceptor_{io_};
  asio::steady_timer retry_{io_};
  /// The oldest is first.
  std::list<Handle> connections_;
  Responder responder_;
  asio::thread_pool responders_{kResponders};
  std::thread thread_;
};

HttpListener::HttpListener(const Address& address) : address_(address) {
  try {
    sockets_ = std::make_unique<Sockets>();
    const tcp::endpoint bound = sockets_->listen(address);
    address_.port = bound.port();
    loopback_ = bound.address().is_loopback();
  } catch (const boost::system::system_error& error) {
    throw UnavailableError(fmt::format(
        "cannot serve HTTP on {}: {}. Give --http another address or port.",
        printable(address.str()),
        error.code() == asio::error::address_in_use ? fmt::format("port {} is taken", address.port)
                                                    : error.code().message()));
  }
}

HttpListener::~HttpListener() = default;

void HttpListener::serve(Responder responder) { sockets_->serve(std::move(responder)); }

}  // namespace shardstep
