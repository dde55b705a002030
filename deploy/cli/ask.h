#pragma once

#include "common/net/access.h"
#include "common/net/address.h"
#include "common/wire/message.h"

namespace shardstep {

/// Sends one request to a server, and returns its answer. Throws the server's refusal, or
/// UnavailableError if there is no server there.
Message ask(const Address& server, const Access& access, const Message& request);

/// The same, for an answer of a known type.
template <typename Answer, typename Request>
Answer ask(const Address& server, const Access& access, Request request) {
  Message reply = ask(server, access, Message({}, std::move(request)));
  Answer* answer = reply.as<Answer>();
  expect(answer != nullptr, "a server answered another question");
  return std::move(*answer);
}

}  // namespace shardstep
