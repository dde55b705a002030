#pragma once

#include <ucontext.h>

#include <functional>
#include <memory>

namespace shardstep::sim {

/// A call stack that runs only when told to, so that a worker's blocking code can live in virtual
/// time on the simulation's one thread.
class Fiber {
 public:
  /// `body` must not throw.
  explicit Fiber(std::function<void()> body);
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  /// From outside: runs it until it yields or ends.
  void resume();
  /// From inside.
  void yield();
  bool ended() const { return ended_; }

 private:
  /// The C++ runtime's per-thread record of exceptions in flight, as the Itanium ABI lays it out.
  struct Exceptions {
    void* caught = nullptr;
    unsigned uncaught = 0;
  };

  static void enter();
  void swap_exceptions();

  std::function<void()> body_;
  std::shared_ptr<void> stack_;
  ucontext_t inside_{};
  ucontext_t outside_{};
  Exceptions exceptions_;
  bool ended_ = false;
};

}  // namespace shardstep::sim
