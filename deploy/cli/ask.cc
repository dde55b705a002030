#include "deploy/cli/ask.h"

#include <array>

#include <fmt/format.h>

#include "common/link.h"
#include "common/text.h"

namespace shardstep {
namespace {

constexpr std::chrono::seconds kPatience(10);

}  // namespace

Message ask(const Address& server, const Message& request) {
  const auto absent = [&](std::string_view what) {
    return UnavailableError(
        fmt::format("no server at {}, which {}.", printable(server.str()), what));
  };
  zmq::context_t context;
  Link link(context, server);
  send(link.socket(), Message({}, msg::Hello{}));
  bool welcomed = false;
  for (Time deadline = Clock::now() + kPatience;;) {
    std::array items = {link.message_item(), link.news_item()};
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
      if (news != Link::News::kConnected) throw absent(describe(*news));
    }
    if (Clock::now() < deadline) continue;
    if (!welcomed) throw absent("does not answer as a Shardstep server");
    fmt::print(stderr, "shardstep: waiting for the disk of server {}\n", printable(server.str()));
    deadline += kPatience;
  }
}

}  // namespace shardstep
