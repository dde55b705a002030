#pragma once

#include <functional>
#include <string>
#include <vector>

#include "common/net/access.h"
#include "common/net/address.h"
#include "common/net/reconnecting_socket.h"
#include "shardstep/error.h"

namespace shardstep {

/// A command's connection to one server. Every call throws the server's
/// refusal, or UnavailableError if there is no server there.
class ServerConnection {
 public:
  ServerConnection(const Address& server, const Access& access);

  /// Throws UsageError, naming `feature`, if the server's kWireRevision is lower.
  void require_revision(uint32_t revision, std::string_view feature) const;

  uint64_t server_id() const { return welcome_.server_id; }
  uint32_t revision() const { return welcome_.revision; }
  const std::string& shm_listener() const { return welcome_.shm_listener; }

  /// Waits for as long as the server's disk takes.
  Message ask(const Message& request);
  /// The same, for an answer of a known type.
  template <typename Answer, typename Request>
  Answer ask(Request request) {
    Message reply = ask(Message({}, std::move(request)));
    Answer* answer = reply.as<Answer>();
    expect(answer != nullptr, "a server answered another question");
    return std::move(*answer);
  }

  /// Its status or its timeline, in JSON. It gives up after 10 s.
  std::string status(bool timeline = false);

  // For several requests at once, of a kind that needs no disk. receive() gives up after 10 s.
  void send(const Message& request);
  Message receive() { return await_answer(false); }

 private:
  Message await_answer(bool needs_disk);

  std::string name_;
  zmq::context_t context_;
  ReconnectingSocket link_;
  msg::Welcome welcome_;
};

struct Attendance {
  std::vector<Address> present;
  /// Why each of the others could not be reached.
  std::vector<Error> absences;
};

/// Connects to each server, and calls any `ask` with it. Throws the first absence unless most are
/// present, since a minority may not have heard of a job's newest checkpoint.
Attendance reach_majority(const std::vector<Address>& servers, const Access& access,
                          const std::function<void(ServerConnection&)>& ask = nullptr);

/// The servers of a command's --servers, or if that is empty of SHARDSTEP_SERVERS. Throws
/// UsageError, which names the command's `flags`.
std::vector<Address> servers_to_ask(const std::string& given, std::string_view flags);

}  // namespace shardstep
