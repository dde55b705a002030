// The rate at which a TableSet serves and updates skewed rows. Peak memory is the process's, so a
// run measures one budget: compare `bench-rows` with `bench-rows --share 0.1`.

#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <ctime>
#include <fstream>
#include <future>
#include <numeric>
#include <random>
#include <thread>

#include <fmt/format.h>
#include <CLI/CLI.hpp>

#include "common/os/posix.h"
#include "server/embedding/table_set.h"

namespace shardstep {
namespace {

constexpr int64_t kDim = 64;
constexpr size_t kLookups = 1024 * 26;
constexpr double kMiB = 1U << 20U;

struct Settings {
  int64_t rows = 2'000'000;
  double share = 2;
  int warm_up = 50;
  int steps = 200;
  int other_work_ms = 0;
  bool snapshots = false;
  std::filesystem::path folder = std::filesystem::temp_directory_path();
};

double now_ms() {
  const auto time = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration<double, std::milli>(time).count();
}

double peak_mib() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") continue;
  double kib = 0;
  status >> kib;
  return kib / 1024;
}

/// What the page cache did not have.
double mib_read_from_device() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<double>(usage.ru_inblock) * 512 / kMiB;
}

void fill(TableSet& set, int64_t rows, size_t width) {
  std::vector<int64_t> ids;
  std::vector<float> values;
  for (int64_t first = 0; first < rows; first += static_cast<int64_t>(ids.size())) {
    ids.resize(std::min<int64_t>(4096, rows - first));
    std::iota(ids.begin(), ids.end(), first);
    values.resize(ids.size() * width);
    set.read_rows(0, ids, values.data());
    set.write_rows({0, ids, values});
  }
}

std::vector<int64_t> draw_ids(std::mt19937_64& random, int64_t rows) {
  std::vector<int64_t> ids(kLookups);
  for (int64_t& id : ids) {
    const double uniform = std::uniform_real_distribution()(random);
    id = static_cast<int64_t>(std::pow(uniform, 4) * static_cast<double>(rows));
  }
  std::sort(ids.begin(), ids.end());
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
  return ids;
}

/// Keeps one snapshot being read on another thread.
class Checkpointer {
 public:
  void poll(TableSet& set) {
    if (reader_.valid()) {
      if (reader_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return;
      reader_.get();
    }
    const double start = now_ms();
    std::shared_ptr snapshot = set.snapshot(true);
    longest_pause_ms = std::max(longest_pause_ms, now_ms() - start);
    ++taken;
    reader_ = std::async(std::launch::async, [snapshot = std::move(snapshot)]() mutable {
      std::exchange(snapshot, nullptr)->read_all([](const RowSpan&) {});
    });
  }

  int taken = 0;
  double longest_pause_ms = 0;

 private:
  std::future<void> reader_;
};

void run(const Settings& settings) {
  const TensorSpec table{.shape = {kDim},
                         .kind = TensorKind::Table,
                         .row_optimizer = OptimizerKind::Adagrad,
                         .init_std = 1};
  const auto table_bytes = static_cast<double>(settings.rows * row_width(table) * sizeof(float));
  const auto budget = static_cast<uint64_t>(table_bytes * settings.share);
  TableSet set({.tensors = {table}},
               {budget, settings.folder / fmt::format("bench-rows-{:x}", random_id())});
  const double fill_start = now_ms();
  fill(set, settings.rows, row_width(table));
  fmt::print("table {:.0f} MiB, budget {:.0f} MiB, written in {:.1f} s\n", table_bytes / kMiB,
             static_cast<double>(budget) / kMiB, (now_ms() - fill_start) / 1000);

  std::mt19937_64 random(0);
  std::vector<float> weights(kLookups * kDim);
  Checkpointer checkpointer;
  TableSet::Counters before;
  std::clock_t cpu_before = 0;
  double rows = 0;
  double read_ms = 0;
  double step_ms = 0;
  for (int step = 0; step < settings.warm_up + settings.steps; ++step) {
    if (step == settings.warm_up) {
      before = set.counters();
      cpu_before = std::clock();
      rows = read_ms = step_ms = 0;
    }
    const std::vector<int64_t> ids = draw_ids(random, settings.rows);
    const double start = now_ms();
    set.read_weights(0, ids, weights.data());
    read_ms += now_ms() - start;
    std::this_thread::sleep_for(std::chrono::milliseconds(settings.other_work_ms));
    const double resumed = now_ms();
    set.keep_version();
    // The weights serve as gradients: those of half their sum of squares.
    set.step(0, {.lr = 0.01, .eps = 1e-10}, step + 1, ids, weights.data(), nullptr);
    if (settings.snapshots && step >= settings.warm_up) checkpointer.poll(set);
    step_ms += now_ms() - resumed;
    rows += static_cast<double>(ids.size());
  }

  const double cpu_ms = 1000.0 * static_cast<double>(std::clock() - cpu_before) / CLOCKS_PER_SEC;
  const auto hits = static_cast<double>(set.counters().hits - before.hits);
  const auto misses = static_cast<double>(set.counters().misses - before.misses);
  fmt::print("a step: {:.0f} rows, {:.1f} ms to read, {:.1f} ms to update, {:.1f} ms of CPU\n",
             rows / settings.steps, read_ms / settings.steps, step_ms / settings.steps,
             cpu_ms / settings.steps);
  fmt::print("{:.0f} rows/s, hit rate {:.1f}%, peak memory {:.0f} MiB\n",
             1000 * rows / (read_ms + step_ms), 100 * hits / (hits + misses), peak_mib());
  fmt::print("{:.0f} MiB of reads missed the page cache\n", mib_read_from_device());
  if (settings.snapshots) {
    fmt::print("{} snapshots, longest pause {:.1f} ms\n", checkpointer.taken,
               checkpointer.longest_pause_ms);
  }
}

}  // namespace
}  // namespace shardstep

int main(int argc, char** argv) {
  shardstep::Settings settings;
  CLI::App app("Reads and updates skewed rows of a table with Adagrad.");
  app.option_defaults()->always_capture_default();
  app.add_option("--rows", settings.rows, "Rows of 64 weights")->check(CLI::PositiveNumber);
  app.add_option("--share", settings.share, "The memory budget over the table's size")
      ->check(CLI::NonNegativeNumber);
  app.add_option("--steps", settings.steps, "Steps to time")->check(CLI::PositiveNumber);
  app.add_option("--other-work-ms", settings.other_work_ms, "An untimed sleep in each step");
  app.add_flag("--snapshots", settings.snapshots, "Read snapshots on another thread throughout");
  app.add_option("--folder", settings.folder, "Where rows spill");
  CLI11_PARSE(app, argc, argv);
  shardstep::run(settings);
}
