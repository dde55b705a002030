#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "common/wire/message.h"
#include "worker/core/remote/letters_generated.h"
#include "worker/core/tensor/tensor_view.h"

namespace shardstep {

using letters::Purpose;
using ValueKind = letters::Kind;
using ValueNode = letters::NodeT;
using Head = letters::HeadT;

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

struct Letter {
  Letter() = default;
  explicit Letter(Purpose purpose, Value its_value = {}) : value(std::move(its_value)) {
    head.purpose = purpose;
  }

  /// Without its value.
  Head head;
  Value value;
};

/// Copies a letter into pieces from `pool`, and hands on each as soon as it is full.
void write_letter(Letter letter, const BytePool& pool, size_t piece_bytes,
                  const std::function<void(Bytes)>& send);

/// Puts together the letters of one sender.
class LetterReader {
 public:
  /// Returns the letter that `piece` completes, if any. Throws ProtocolError.
  std::optional<Letter> read(const Bytes& piece);

 private:
  void open_head();

  BytePool pool_;
  /// Where the next bytes go.
  std::deque<std::span<std::byte>> gaps_;
  /// Only until it is whole.
  Bytes head_;
  Letter letter_;
};

}  // namespace shardstep
