#include "common/message.h"

#include <memory>

#include <fmt/format.h>

#include "common/text.h"

namespace shardstep {
namespace {

template <typename T>
size_t length_of(const T* vector) {
  return vector == nullptr ? 0 : vector->size();
}

// The verifier lets many entries point at the same bytes, so a small header could unpack to
// gigabytes. Honest ones never share, which bounds their contents by their own size.
void expect_no_sharing(const wire::Envelope& envelope, size_t header_bytes) {
  size_t total = 0;
  const auto add = [&](size_t bytes) {
    total += bytes;
    expect(total <= header_bytes, "a message header refers to more than it holds");
  };
  const auto add_strings = [&](const auto* strings) {
    for (size_t i = 0; i < length_of(strings); ++i) add(1 + strings->Get(i)->size());
  };

  const auto add_states = [&](const auto* holder) {
    for (size_t i = 0; holder != nullptr && i < length_of(holder->states()); ++i) {
      const wire::NamedState* state = holder->states()->Get(i);
      add(1 + length_of(state->name()) + length_of(state->value()));
    }
  };

  add_states(envelope.body_as_Report());
  if (const auto* commit = envelope.body_as_Commit()) add_states(commit->report());
  if (const auto* request = envelope.body_as_Checkpoint()) add_states(request->report());
  if (const auto* lease = envelope.body_as_Lease()) add_states(lease->progress());
  if (const auto* turn = envelope.body_as_NextTurn();
      turn != nullptr && turn->commit() != nullptr) {
    add_states(turn->commit()->report());
  }
  if (const auto* apply = envelope.body_as_Apply();
      apply != nullptr && apply->commit() != nullptr) {
    add_states(apply->commit()->report());
  }
  if (const auto* started = envelope.body_as_Started()) add_states(started->progress());
  if (const auto* loaded = envelope.body_as_Loaded()) add_states(loaded->progress());
  if (const auto* save = envelope.body_as_Save()) add_states(save->progress());
  if (const auto* list = envelope.body_as_Jobs()) {
    for (size_t i = 0; i < length_of(list->jobs()); ++i)
      add(length_of(list->jobs()->Get(i)->name()));
  }

  const wire::JobSpec* spec = nullptr;
  if (const auto* attach = envelope.body_as_Attach()) spec = attach->spec();
  if (const auto* open = envelope.body_as_Open()) spec = open->spec();
  if (spec != nullptr) {
    add_strings(spec->addresses());
    for (size_t i = 0; i < length_of(spec->tensors()); ++i) {
      const wire::TensorSpec* tensor = spec->tensors()->Get(i);
      add(length_of(tensor->name()) + length_of(tensor->shape()) + length_of(tensor->host()));
      add_strings(tensor->aliases());
    }
  }
  if (const auto* decision = envelope.body_as_Decision()) {
    for (size_t i = 0; i < length_of(decision->contributions()); ++i) {
      const wire::Contribution* contribution = decision->contributions()->Get(i);
      add(length_of(contribution->revisions()) + length_of(contribution->present()));
    }
  }
}

}  // namespace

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

Error error_from_peer(int code, const std::string& text) {
  constexpr size_t kLongest = 8192;
  return {static_cast<ExitCode>(code), printable(text.substr(0, kLongest))};
}

void expect(bool condition, const char* what) {
  if (!condition) throw ProtocolError(fmt::format("protocol error: {}.", what));
}

}  // namespace shardstep
