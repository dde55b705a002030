#include "worker/core/remote/call_message.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "common/base/arithmetic.h"
#include "common/net/relay.h"
#include "common/wire/wire_checks.h"

namespace shardstep {
namespace {

/// No element is wider, so none is cut in two by the end of a piece.
constexpr size_t kCallMessageUnit = 16;

size_t padded_size(const TensorView& tensor) {
  return round_up(tensor.elements * dtype_size(tensor.dtype), kCallMessageUnit);
}

TensorView view_of_bytes(void* data, size_t size) {
  return {.data = data, .dtype = DType::UInt8, .elements = size};
}

/// Aligned as torch's own tensors are, since the bits that a BLAS gives depend on that.
Bytes room_for_tensor(const BytePool& pool, size_t size) {
  constexpr size_t kAlignment = 64;
  // A pool keeps what it has once given out, which is too much for a very large block.
  constexpr size_t kLargestPooled = size_t{32} << 20U;
  if (size >= kSmallestShmRef && size <= kLargestPooled) return relay::take_block(pool, size);
  const Bytes block = Bytes::allocate(size + kAlignment);
  return block.slice(-std::bit_cast<uintptr_t>(block.data()) % kAlignment, size);
}

void check_nesting(const std::vector<ValueNode>& nodes) {
  std::vector<int64_t> missing = {nodes.empty() ? 0 : 1};
  for (const ValueNode& node : nodes) {
    while (!missing.empty() && missing.back() == 0) missing.pop_back();
    expect(!missing.empty() && node.kind <= ValueKind::MAX, "a value is malformed");
    --missing.back();
    if (node.kind < ValueKind::Tuple) continue;
    expect(node.integer >= 0 && missing.size() <= kDeepestValue &&
               (node.kind != ValueKind::Dict || node.integer % 2 == 0),
           "a value is malformed");
    missing.push_back(node.integer);
  }
  expect(std::count(missing.begin(), missing.end(), 0) == std::ssize(missing),
         "a value is cut short");
}

uint64_t checked_elements(const ValueNode& tensor) {
  expect(tensor.dtype <= DType::MAX, "a tensor is of an unknown type");
  expect(is_possible_shape(tensor.shape), "a tensor has an impossible shape");
  return element_count(tensor.shape);
}

}  // namespace

bool Value::requires_grad() const {
  return std::any_of(nodes.begin(), nodes.end(), [](auto& node) { return node.requires_grad; });
}

void write_call_message(CallMessage call_message, const BytePool& pool, size_t piece_bytes,
                        const std::function<void(Bytes)>& send) {
  call_message.head.value = std::move(call_message.value.nodes);
  flatbuffers::FlatBufferBuilder builder;
  builder.Finish(call_messages::Head::Pack(builder, &call_message.head));
  std::array<uint64_t, 2> prefix = {builder.GetSize()};
  std::vector<TensorView>& parts = call_message.value.tensors;
  parts.insert(parts.begin(), {view_of_bytes(prefix.data(), sizeof prefix),
                               view_of_bytes(builder.GetBufferPointer(), builder.GetSize())});
  size_t left = 0;
  for (const TensorView& part : parts) left += padded_size(part);

  Bytes piece;
  size_t filled = 0;
  for (const TensorView& part : parts) {
    const size_t width = dtype_size(part.dtype);
    for (uint64_t first = 0; first < part.elements;) {
      if (piece.empty()) piece = relay::take_block(pool, std::min(left, piece_bytes));
      const size_t count =
          std::min<uint64_t>(part.elements - first, (piece.size() - filled) / width);
      const size_t taken = round_up(count * width, kCallMessageUnit);
      std::memset(piece.data() + filled + count * width, 0, taken - count * width);
      read_elements(part, first, count, part.dtype, piece.data() + filled);
      first += count;
      left -= taken;
      filled = (filled + taken) % piece.size();
      if (filled == 0) send(std::exchange(piece, {}));
    }
  }
}

std::optional<CallMessage> CallMessageReader::read(const Bytes& piece) {
  std::span<const std::byte> rest(piece.data(), piece.size());
  if (gaps_.empty()) {
    uint64_t size = 0;
    expect(rest.size() >= kCallMessageUnit, "a call message is cut short");
    std::memcpy(&size, rest.data(), sizeof size);
    expect(size > 0 && size < FLATBUFFERS_MAX_BUFFER_SIZE - kCallMessageUnit,
           "a call message is too long");
    head_ = Bytes::allocate(round_up(size, kCallMessageUnit));
    gaps_.emplace_back(head_.data(), head_.size());
    rest = rest.subspan(kCallMessageUnit);
  }
  while (!rest.empty()) {
    expect(!gaps_.empty(), "a call message goes on after its end");
    std::span<std::byte>& gap = gaps_.front();
    const size_t size = std::min(gap.size(), rest.size());
    std::memcpy(gap.data(), rest.data(), size);
    gap = gap.subspan(size);
    rest = rest.subspan(size);
    if (!gap.empty()) break;
    gaps_.pop_front();
    if (!head_.empty()) open_head();
  }
  return gaps_.empty() ? std::optional(std::exchange(call_message_, CallMessage())) : std::nullopt;
}

void CallMessageReader::open_head() {
  const Bytes head = std::exchange(head_, {});
  flatbuffers::Verifier verifier(head.at<uint8_t>(), head.size());
  expect(call_messages::VerifyHeadBuffer(verifier), "a call message is damaged");
  const call_messages::Head& stored = *call_messages::GetHead(head.data());
  expect_aligned(stored.released_graphs());
  expect_aligned(stored.job());
  expect_aligned(stored.commit());
  if (const auto* nodes = stored.value()) {
    for (const call_messages::Node* node : *nodes) expect_aligned(node->shape());
  }
  stored.UnPackTo(&call_message_.head);
  Value& value = call_message_.value = {.nodes = std::move(call_message_.head.value)};
  check_nesting(value.nodes);
  for (const ValueNode& node : value.nodes) {
    if (node.kind != ValueKind::Tensor) continue;
    TensorView tensor{.dtype = node.dtype, .elements = checked_elements(node)};
    const size_t size = padded_size(tensor);
    const auto memory = std::make_shared<Bytes>(room_for_tensor(pool_, size));
    tensor.owner = memory;
    tensor.data = memory->data();
    if (size > 0) gaps_.emplace_back(memory->data(), size);
    value.tensors.push_back(std::move(tensor));
  }
}

}  // namespace shardstep
