#include "common/wire/message.h"

#include <memory>

#include <fmt/format.h>

#include "common/base/text.h"
#include "common/wire/wire_checks.h"

namespace shardstep {
namespace {

/// It has no default, so the compiler names a message that the table lacks.
unsigned traits_of(wire::Body type) {
  switch (type) {
#define SHARDSTEP_CASE(Name, traits) \
  case wire::Body::Name:             \
    return (traits);
    SHARDSTEP_MESSAGES(SHARDSTEP_CASE)  // NOLINT(bugprone-branch-clone)
#undef SHARDSTEP_CASE
    case wire::Body::NONE:
      break;
  }
  return 0;
}

}  // namespace

bool Message::is(MessageTrait trait) const { return (traits_of(type()) & trait) != 0; }

Message Message::decode(const Bytes& header, Bytes payload) {
  flatbuffers::Verifier verifier(header.at<uint8_t>(), header.size());
  expect(wire::VerifyEnvelopeBuffer(verifier), "a message is damaged, or not Shardstep's");
  const wire::Envelope& envelope = *wire::GetEnvelope(header.data());
  if (envelope.version() != kWireVersion) {
    throw ProtocolError(fmt::format(
        "a peer speaks version {} of the protocol and another speaks version {}. Run the same "
        "release of Shardstep on workers and servers.",
        envelope.version(), kWireVersion));
  }
  expect_no_sharing(envelope, header.size());
  expect_aligned(envelope);

  Message message;
  envelope.UnPackTo(&message.envelope_);
  expect(message.envelope_.body.value != nullptr, "a message is of an unknown type");
  message.payload_ = std::move(payload);
  return message;
}

Bytes Message::encode_header() const {
  flatbuffers::FlatBufferBuilder builder(256);
  FinishEnvelopeBuffer(builder, wire::Envelope::Pack(builder, &envelope_));
  auto buffer = std::make_shared<flatbuffers::DetachedBuffer>(builder.Release());
  return {buffer, buffer->data(), buffer->size()};
}

UsageError server_too_old(std::string_view feature) {
  return UsageError(fmt::format(
      "{} needs newer servers than these. Run this release of Shardstep on all of them.", feature));
}

Error error_from_peer(int code, const std::string& text) {
  constexpr size_t kLongest = 8192;
  return {static_cast<ExitCode>(code), printable(text.substr(0, kLongest))};
}

}  // namespace shardstep
