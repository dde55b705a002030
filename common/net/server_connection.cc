#include "common/net/server_connection.h"

#include <fmt/format.h>

#include "common/base/text.h"
#include "common/os/posix.h"

namespace shardstep {

ServerConnection::ServerConnection(const Address& server, const Access& access)
    : name_(printable(server.str())), link_(context_, server, access) {
  link_.send(Message({}, msg::Hello{}));
  const Message greeting = receive();
  const auto* welcome = greeting.as<msg::Welcome>();
  expect(welcome != nullptr, "a server answered another question");
  welcome_ = *welcome;
}

void ServerConnection::require_revision(uint32_t revision, std::string_view feature) const {
  if (welcome_.revision < revision) throw server_too_old(feature);
}

void ServerConnection::send(const Message& request) { shardstep::send(link_.socket(), request); }

Message ServerConnection::ask(const Message& request) {
  send(request);
  return await_answer(true);
}

std::string ServerConnection::status(bool timeline) {
  send(Message({}, msg::AskStatus{.timeline = timeline}));
  const Message reply = receive();
  expect(reply.type() == wire::Body::Status, "a server answered another question");
  return {reply.payload().at<char>(), reply.payload().size()};
}

Message ServerConnection::await_answer(bool needs_disk) {
  constexpr std::chrono::seconds kPatience(10);
  const auto absent = [&](std::string_view what) {
    return UnavailableError(fmt::format("no server at {}, which {}.", name_, what));
  };
  bool is_retrying = false;
  for (Time deadline = Clock::now() + kPatience;;) {
    std::vector<zmq::pollitem_t> items;
    link_.add_poll_items(items);
    poll(items, deadline);
    if (auto frames = shardstep::receive(link_.socket(), false)) {
      Message reply = std::move(*frames).decode();
      if (const auto* failure = reply.as<msg::Failure>())
        throw_typed(error_from_peer(failure->code, failure->text));
      return reply;
    }
    while (const auto news = link_.next_news()) {
      if (const auto refusal = link_.refusal(*news)) throw_typed(*refusal);
      // It takes a second handshake to tell a wrong key from a server that has just died.
      if (news == ReconnectingSocket::News::kNoHandshake) {
        is_retrying = !is_retrying;
      } else if (news != ReconnectingSocket::News::kConnected &&
                 (news != ReconnectingSocket::News::kBroken || !is_retrying)) {
        throw absent(describe(*news));
      }
    }
    if (Clock::now() < deadline) continue;
    if (link_.endpoint().host.empty()) throw absent(kLookupIsPending);
    if (!needs_disk) throw absent("does not answer as a Shardstep server");
    fmt::print(stderr, "shardstep: waiting for the disk of server {}\n", name_);
    deadline += kPatience;
  }
}

Attendance reach_majority(const std::vector<Address>& servers, const Access& access,
                          const std::function<void(ServerConnection&)>& ask) {
  Attendance found;
  for (const Address& server : servers) {
    try {
      ServerConnection connection(server, access);
      if (ask) ask(connection);
      found.present.push_back(server);
    } catch (const UnavailableError& error) {
      found.absences.push_back(error);
    }
  }
  if (!found.absences.empty() && found.absences.size() >= found.present.size())
    throw_typed(found.absences.front());
  return found;
}

std::vector<Address> servers_to_ask(const std::string& given, std::string_view flags) {
  const std::string list = given.empty() ? environment("SHARDSTEP_SERVERS").value_or("") : given;
  if (list.empty()) throw UsageError(fmt::format("give {}, or set SHARDSTEP_SERVERS.", flags));
  return parse_server_list(list);
}

}  // namespace shardstep
