#include "deploy/cli/ask.h"

#include <vector>

#include <fmt/format.h>

#include "common/base/text.h"
#include "common/net/reconnecting_socket.h"

namespace shardstep {
namespace {

constexpr std::chrono::seconds kPatience(10);

}  // namespace

Message ask(const Address& server, const Access& access, const Message& request) {
  const auto absent = [&](std::string_view what) {
    return UnavailableError(
        fmt::format("no server at {}, which {}.", printable(server.str()), what));
  };
  zmq::context_t context;
  ReconnectingSocket link(context, server, access);
  link.send(Message({}, msg::Hello{}));
  bool welcomed = false;
  bool is_retrying = false;
  for (Time deadline = Clock::now() + kPatience;;) {
    std::vector<zmq::pollitem_t> items;
    link.add_poll_items(items);
    poll(items, deadline);
    while (auto frames = receive(link.socket(), false)) {
      Message reply = std::move(*frames).decode();
      if (const auto* failure = reply.as<msg::Failure>()) {
        throw_typed(error_from_peer(failure->code, failure->text));
      }
      if (std::exchange(welcomed, true)) return reply;
      send(link.socket(), request);
    }
    while (const auto news = link.next_news()) {
      if (const auto refusal = link.refusal(*news)) throw_typed(*refusal);
      // It takes a second handshake to tell a wrong key from a server that has just died.
      if (news == ReconnectingSocket::News::kNoHandshake) {
        is_retrying = !is_retrying;
      } else if (news != ReconnectingSocket::News::kConnected &&
                 (news != ReconnectingSocket::News::kBroken || !is_retrying)) {
        throw absent(describe(*news));
      }
    }
    if (Clock::now() < deadline) continue;
    if (link.endpoint().host.empty()) throw absent(kLookupIsPending);
    if (!welcomed) throw absent("does not answer as a Shardstep server");
    fmt::print(stderr, "shardstep: waiting for the disk of server {}\n", printable(server.str()));
    deadline += kPatience;
  }
}

}  // namespace shardstep
