// The server's step for two gradients beside torch's add, divide and fused Adam, in turns on one
// thread: bench-kernel ELEMENTS REPEATS.

#include <iostream>

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>

#include "common/base/clock.h"
#include "server/optim/chunk_task.h"

namespace shardstep {
namespace {

const Hyperparameters kAdam{.lr = 1e-3, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8};

/// The tasks that a shard would run, on the memory that it would have.
class ServerSide {
 public:
  ServerSide(const at::Tensor& weights, const std::array<at::Tensor, 2>& gradients) {
    const JobSpec spec{.tensors = {{.shape = {weights.numel()}}},
                       .chunk_bytes = 1U << 20U,
                       .addresses = {"server"}};
    plan_->placement = std::make_shared<Placement>(spec);
    plan_->decision.contributions.assign(2, {.present = {1}});
    plan_->decision.slot_scale = 0.5;
    for (const Chunk& chunk : plan_->placement->chunks()) {
      const auto piece = [&](const at::Tensor& of) {
        return Bytes::copy_of(of.data_ptr<float>() + chunk.segments[0].first, chunk.bytes);
      };
      inputs_.push_back({piece(gradients[0]), piece(gradients[1])});
      tasks_.push_back({.chunk = static_cast<uint32_t>(tasks_.size()),
                        .plan = plan_,
                        .values = {.weights = plan_->pool.take_copy(piece(weights))},
                        .rules = {make_rule(OptimizerKind::Adam, kAdam, 1, 0b011)}});
    }
  }

  /// As a shard does, it keeps the version before as a restore point.
  void step() {
    std::vector<ChunkValues> restore_point;
    for (ChunkTask& task : tasks_) {
      restore_point.push_back(task.values);
      task.inputs = inputs_[task.chunk];
      task.run();
    }
  }

 private:
  std::shared_ptr<RoundPlan> plan_ = std::make_shared<RoundPlan>();
  std::vector<std::vector<Bytes>> inputs_;
  std::vector<ChunkTask> tasks_;
};

template <typename Work>
void time(const char* label, Work work) {
  const Time began = Clock::now();
  work();
  std::cout << label << ' ' << seconds(Clock::now() - began) << '\n';
}

void compare(int64_t elements, int repeats) {
  at::set_num_threads(1);
  const at::Tensor weights = at::randn({elements});
  const std::array gradients = {at::randn({elements}), at::randn({elements})};
  ServerSide server(weights, gradients);
  const at::Tensor mean = at::zeros({elements});
  const at::Tensor square = at::zeros({elements});
  for (int repeat = -2; repeat < repeats; ++repeat) {
    time(repeat < 0 ? "warm_up" : "shardstep_seconds", [&] { server.step(); });
    time(repeat < 0 ? "warm_up" : "torch_seconds", [&] {
      gradients[0].add_(gradients[1]).div_(2);
      at::_fused_adam_({weights}, {gradients[0]}, {mean}, {square}, {}, {at::ones({})}, kAdam.lr,
                       kAdam.beta1, kAdam.beta2, 0, kAdam.eps, false, false);
    });
  }
}

}  // namespace
}  // namespace shardstep

int main(int argc, char** argv) {
  if (argc != 3) return 64;
  shardstep::compare(std::stol(argv[1]), std::stoi(argv[2]));
}
