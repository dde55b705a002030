// Message::decode(). An input is a header.

#include <cstring>

#include "tests/fuzz/fields.h"
#include "tests/fuzz/recorder.h"
#include "tests/fuzz/target.h"

namespace shardstep::fuzz {
namespace {

constexpr size_t kLongestSeed = 2048;

std::string text_of(const Bytes& bytes) { return {bytes.at<char>(), bytes.size()}; }

std::optional<Message> decoded(std::string_view header) try {
  return Message::decode(Bytes::copy_of(header.data(), header.size()), {});
} catch (const ProtocolError&) {
  return std::nullopt;
}

bool run_wire(std::string_view input) {
  std::optional<Message> message = decoded(input);
  if (!message) return false;
  const std::string once = text_of(message->encode_header());
  // Entries of 4 bytes may share a table of scalars, of which the largest has about 100 bytes.
  require(once.size() <= 32 * input.size(), "a header unpacks to far more than it holds");
  const std::optional<Message> again = decoded(once);
  require(again && text_of(again->encode_header()) == once, "a header does not encode as itself");
  return true;
}

/// Each type as a worker or a server sent it, if one did, and with some of its fields set.
std::vector<std::string> wire_seeds() {
  std::set<std::string> seeds;
  for (const Conversation& conversation : conversations()) {
    for (const auto& [type, packets] : conversation.packets) {
      if (packets.back().header.size() < kLongestSeed) seeds.insert(text_of(packets.back().header));
    }
  }
  for (uint8_t number = 0; number < static_cast<uint8_t>(wire::Body::MAX); ++number) {
    Bytes header = with_type(Message({}, msg::Hello{}).encode_header(), body_type(number));
    for (uint8_t field = 0; field < 40; ++field) {
      header = with_change(header, {{field, static_cast<uint8_t>(field / 3)}, 5, {2, 1}});
    }
    seeds.insert(text_of(header));
  }
  return {seeds.begin(), seeds.end()};
}

void mutate_header(std::string& input, Random& random) {
  const std::optional<Message> message = random() % 2 == 0 ? decoded(input) : std::nullopt;
  if (!message) return mutate_bytes(input, random);
  input = text_of(with_change(message->encode_header(), std::bit_cast<Change>(random())));
}

}  // namespace

const Target kWire = {"wire", run_wire, wire_seeds, mutate_header};

}  // namespace shardstep::fuzz
