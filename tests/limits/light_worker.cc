// light-worker: all the workers of a job, as threads, for one job after another. It fails unless
// every worker ends with exactly the right weights.

#include <atomic>
#include <latch>
#include <thread>

#include <fmt/format.h>
#include <CLI/CLI.hpp>

#include "common/os/posix.h"
#include "common/os/program.h"
#include "tests/limits/toy_worker.h"

namespace shardstep {
namespace {

struct Flags {
  std::string servers;
  std::string job = "light";
  /// Jobs take these in turn.
  std::vector<std::string> modes = {"fixed"};
  int jobs = 1;
  /// A power of two, so that an average is exact.
  int workers = 2;
  int64_t steps = 3;
  int64_t elements = 5000;
  bool endless = false;
};

/// One job's workers. Slot or rank i always gives the gradient -2 (i + 1).
class Team {
 public:
  Team(const Flags& flags, int number, const SignalQueue& signals)
      : flags_(flags),
        signals_(signals),
        name_(fmt::format("{}-{}", flags.job, number)),
        mode_(flags.modes[number % flags.modes.size()]),
        has_table_(number % 2 == 1),
        steps_(flags.endless ? INT64_MAX : flags.steps),
        seated_(flags.workers) {}

  void run() {
    std::vector<std::jthread> threads;
    threads.reserve(flags_.workers);
    for (int rank = 0; rank < flags_.workers; ++rank) {
      threads.emplace_back([this, rank] {
        try {
          work(rank);
        } catch (const Error& error) {
          fmt::print(stderr, "light-worker: error: {}\n", error.what());
          std::_Exit(error.exit_code());  // The others may be waiting for this one.
        }
      });
    }
    threads.clear();
    fmt::print("{} has the right weights after {} steps\n", name_, steps_.load());
  }

 private:
  void work(int rank) {
    ToyWorker worker(
        {.options = {.servers = flags_.servers,
                     .job = name_,
                     .rank = rank,
                     .world_size = flags_.workers,
                     .mode = mode_ == "async" ? "async" : "sync",
                     .slots = mode_ == "elastic" ? std::optional(flags_.workers) : std::nullopt},
         .sizes = {flags_.elements, 3},
         .table = has_table_ ? std::optional(OptimizerKind::SGD) : std::nullopt});
    seated_.arrive_and_wait();
    const auto train = [&](int slot) {
      worker.backward(static_cast<float>(-2 * (slot + 1)));
      worker.job().take_step(std::nullopt);
    };
    if (mode_ == "elastic") {
      for (const Slot& slot : worker.job().slots(steps_)) train(slot.slot);
    } else {
      for (int64_t step = 0; step < steps_; ++step) {
        if (flags_.endless && rank == 0) pace(step);
        train(rank);
      }
      worker.job().join();
    }
    const int64_t expected =
        steps_ * (flags_.workers + 1) * (mode_ == "async" ? flags_.workers : 1);
    for (const float weight : worker.weights()) {
      if (weight == static_cast<float>(expected)) continue;
      throw DataError(fmt::format("{} has a weight of {}, not {}.", name_, weight, expected));
    }
    worker.job().close();
  }

  /// The other ranks cannot pass this step before rank 0 has taken it, so they see its limit.
  void pace(int64_t step) {
    fmt::print("step {}\n", step);
    std::this_thread::sleep_for(std::chrono::milliseconds(10));  // As if it computed.
    if (signals_.take()) steps_ = step + 1;
  }

  const Flags& flags_;
  const SignalQueue& signals_;
  std::string name_;
  std::string mode_;
  bool has_table_;
  std::atomic<int64_t> steps_;
  std::latch seated_;
};

}  // namespace
}  // namespace shardstep

int main(int argc, char** argv) {
  shardstep::Flags flags;
  CLI::App app("Trains tiny jobs without torch, and checks their weights.", "light-worker");
  app.add_option("--servers", flags.servers)->required();
  app.add_option("--job", flags.job, "Each job's name is this and its number");
  app.add_option("--modes", flags.modes, "Any of fixed, elastic and async");
  app.add_option("--jobs", flags.jobs, "Every second one has a table");
  app.add_option("--workers", flags.workers, "A power of two");
  app.add_option("--steps", flags.steps);
  app.add_option("--elements", flags.elements);
  app.add_flag("--endless", flags.endless, "A fixed job prints its steps until SIGUSR1");
  return shardstep::run_program(app, argc, argv, [&] {
    const shardstep::SignalQueue signals({SIGUSR1});
    for (int number = 0; number < flags.jobs; ++number) {
      shardstep::Team(flags, number, signals).run();
    }
    return 0;
  });
}
