#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "common/wire/message.h"
#include "worker/core/remote/call_messages_generated.h"
#include "worker/core/tensor/tensor_view.h"

namespace shardstep {

using call_messages::Purpose;
using ValueKind = call_messages::Kind;
using ValueNode = call_messages::NodeT;
using Head = call_messages::HeadT;

/// How deep containers may be nested in a Value.
constexpr size_t kDeepestValue = 64;

/// Tensors and plain values, in containers: all that can travel to and from a remote module.
struct Value {
  std::vector<ValueNode> nodes;
  /// One on the host for each node that is a tensor. Those that have arrived are contiguous, and
  /// are nobody else's.
  std::vector<TensorView> tensors;

  bool requires_grad() const;
};

struct CallMessage {
  CallMessage() = default;
  explicit CallMessage(Purpose purpose, Value its_value = {}) : value(std::move(its_value)) {
    head.purpose = purpose;
  }

  /// Without its value.
  Head head;
  Value value;
};

/// Copies a call message into pieces from `pool`, and hands on each as soon as it is full.
void write_call_message(CallMessage call_message, const BytePool& pool, size_t piece_bytes,
                        const std::function<void(Bytes)>& send);

/// Puts together the call messages of one sender.
class CallMessageReader {
 public:
  /// Returns the call message that `piece` completes, if any. Throws ProtocolError.
  std::optional<CallMessage> read(const Bytes& piece);

 private:
  void open_head();

  BytePool pool_;
  /// Where the next bytes go.
  std::deque<std::span<std::byte>> gaps_;
  /// Only until it is whole.
  Bytes head_;
  CallMessage call_message_;
};

}  // namespace shardstep
