#include "server/runtime/authenticator.h"

#include <array>

#include <fmt/format.h>
#include <zmq_addon.hpp>

#include "common/base/text.h"

namespace shardstep {
namespace {

/// The frames of a request, from ZeroMQ's RFC 27.
enum ZapFrame { kZapVersion, kRequestId, kDomain, kPeerAddress, kRoute, kMechanism, kCredentials };

}  // namespace

Authenticator::Authenticator(zmq::context_t& context, const Access& access, size_t connection_limit)
    : requests_(context, zmq::socket_type::rep),
      token_(access.token),
      connection_limit_(connection_limit) {
  if (access.key) {
    if (!access.key->is_for_servers()) {
      throw UsageError("the key is a client's. A server needs server.key from `shardstep keygen`.");
    }
    public_keys_.insert(access.key->server);  // Servers dial one another.
    for (const auto& [name, key] : access.key->clients) public_keys_.insert(key);
  }
  requests_.set(zmq::sockopt::linger, 0);
  requests_.bind("inproc://zeromq.zap.01");
}

bool Authenticator::admits(const std::vector<zmq::message_t>& request) const {
  const std::string_view mechanism = request.at(kMechanism).to_string_view();
  if (token_) {
    return mechanism == "PLAIN" &&
           same_secret(request.at(kCredentials + 1).to_string_view(), *token_);
  }
  if (public_keys_.empty()) return true;
  if (mechanism != "CURVE") return false;
  const zmq::message_t& key = request.at(kCredentials);
  std::array<char, 41> text{};
  return key.size() == 32 &&
         zmq_z85_encode(text.data(), key.data<uint8_t>(), key.size()) != nullptr &&
         public_keys_.contains(text.data());
}

void Authenticator::answer(size_t connections) {
  for (std::vector<zmq::message_t> request;
       zmq::recv_multipart(requests_, std::back_inserter(request), zmq::recv_flags::dontwait);
       request.clear()) {
    constexpr int kStatusAdmitted = 200;
    int status = kStatusAdmitted;
    if (const bool is_known = admits(request); !is_known || connections > connection_limit_) {
      status = is_known ? kStatusFull : kStatusDenied;
      ++denied_;
      log_.warn(fmt::format("turned away {}: {}", printable(request[kPeerAddress].to_string_view()),
                            is_known ? "the server is at its --max-connections"
                            : token_ ? "its token is wrong"
                                     : "its key is not among the clients"));
    }
    const std::string code = std::to_string(status);
    // Then come a text, a user and metadata, which are left empty.
    const std::array<zmq::const_buffer, 6> reply = {
        zmq::str_buffer("1.0"), zmq::buffer(request[kRequestId].to_string_view()),
        zmq::buffer(code)};
    zmq::send_multipart(requests_, reply);
  }
}

}  // namespace shardstep
