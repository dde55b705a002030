#pragma once

#include <cstdint>
#include <fstream>
#include <optional>
#include <string>

#include "common/base/clock.h"
#include "worker/torch/trainer/flags.h"

namespace shardstep::trainer {

struct StepResult {
  /// Steps done, this one included.
  int64_t step;
  /// Of this worker's batch.
  double loss;
  double lr;
  std::optional<double> grad_norm;
};

struct Evaluation {
  double loss = 0;
  /// For classes, not for regression.
  std::optional<double> accuracy;
};

/// Writes progress to standard output, and to the --metrics file as JSON lines.
class Reporter {
 public:
  /// Throws DataError if the --metrics or --out file cannot be written.
  Reporter(const Flags& flags, int64_t total_steps, int64_t samples_per_step);

  /// Starts the clock, with `step` steps done.
  void start(int64_t step) {
    began_ = interval_began_ = Clock::now();
    reported_step_ = step;
  }
  void on_step(const StepResult& result);
  void on_evaluation(int64_t step, const Evaluation& evaluation, Duration took);

 private:
  void record(const std::string& json);

  const Flags& flags_;
  int64_t total_steps_;
  int64_t samples_per_step_;
  std::ofstream metrics_;
  Time began_;
  // Since the last progress line.
  Time interval_began_;
  int64_t reported_step_ = 0;
  /// This worker's own. In an open job others take steps too.
  int64_t steps_ = 0;
  double loss_sum_ = 0;
};

}  // namespace shardstep::trainer
