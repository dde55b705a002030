#include "tests/sim/fiber.h"

#include <cxxabi.h>

#include <cstring>

#include "common/memory/bytes.h"

namespace shardstep::sim {
namespace {

constexpr size_t kStackBytes = 256U << 10U;

/// makecontext() can pass only ints.
Fiber* entering = nullptr;

}  // namespace

Fiber::Fiber(std::function<void()> body) : body_(std::move(body)) {
  static const BytePool stacks;
  const auto stack = std::make_shared<Bytes>(stacks.take(kStackBytes));
  stack_ = stack;
  getcontext(&inside_);
  inside_.uc_stack = {.ss_sp = stack->data(), .ss_size = kStackBytes};
  inside_.uc_link = &outside_;
  makecontext(&inside_, enter, 0);
}

void Fiber::enter() {
  Fiber& fiber = *entering;
  fiber.body_();
  fiber.ended_ = true;
}

// A worker may wait inside a catch block, while another throws.
void Fiber::swap_exceptions() {
  const Exceptions own = exceptions_;
  std::memcpy(static_cast<void*>(&exceptions_), abi::__cxa_get_globals(), sizeof exceptions_);
  std::memcpy(static_cast<void*>(abi::__cxa_get_globals()), &own, sizeof own);
}

void Fiber::resume() {
  entering = this;
  swap_exceptions();
  swapcontext(&outside_, &inside_);
  swap_exceptions();
}

void Fiber::yield() { swapcontext(&inside_, &outside_); }

}  // namespace shardstep::sim
