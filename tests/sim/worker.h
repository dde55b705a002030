#pragma once

#include <functional>
#include <memory>

#include "tests/sim/fiber.h"
#include "tests/sim/server.h"
#include "worker/core/net/network.h"

namespace shardstep::sim {

/// One worker process: the script on a fiber, and in place of the link thread, its Clients on
/// simulated wires.
class WorkerProcess final : private Network {
 public:
  /// `on_exit` gets the exit code.
  WorkerProcess(const Surroundings& around, uint32_t rank, std::function<void(int)> on_exit);
  ~WorkerProcess() override;

  Machine& machine() { return *machine_; }
  /// Its script stops until then, though its heartbeats go on.
  void hang_until(Time time) { hung_until_ = time; }
  void kill();
  bool running() const { return !fiber_.ended(); }

 private:
  class Line;

  std::unique_ptr<ClientHandle> connect(const Settings& settings, Client client) override;
  Time now() override { return around_.timeline.now(); }
  void sleep(Duration duration) override;
  uint64_t random() override { return around_.timeline.bits(); }

  void run();
  /// On the fiber. Returns false if the process has been killed.
  bool wait_until(const std::function<bool()>& condition);
  void wake(Time when);

  Surroundings around_;
  uint32_t rank_;
  std::function<void(int)> on_exit_;
  std::shared_ptr<Machine> machine_ = std::make_shared<Machine>();
  Time hung_until_;
  bool killed_ = false;
  uint64_t connections_ = 0;
  std::shared_ptr<void> alive_ = std::make_shared<char>();
  Fiber fiber_;
};

}  // namespace shardstep::sim
