#include "worker/torch/trainer/reporter.h"

#include <unistd.h>

#include <cmath>
#include <filesystem>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "common/base/text.h"
#include "shardstep/error.h"

namespace shardstep::trainer {
namespace {

constexpr std::chrono::seconds kProgressInterval(5);

std::string clock_face(double seconds) {
  const int64_t whole = std::llround(seconds);
  return whole < 3600 ? fmt::format("{}:{:02}", whole / 60, whole % 60)
                      : fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

DataError cannot_write(const std::string& path, const std::string& why) {
  return DataError(fmt::format("cannot write {}: {}.", quote(path), why));
}

}  // namespace

Reporter::Reporter(const Flags& flags, int64_t total_steps, int64_t samples_per_step)
    : flags_(flags), total_steps_(total_steps), samples_per_step_(samples_per_step) {
  // Better to find out now than after the training.
  if (!flags.out.empty()) {
    const auto path = std::filesystem::absolute(flags.out);
    if (access(path.parent_path().c_str(), W_OK) != 0) throw cannot_write(flags.out, errno_text());
    if (is_directory(path)) throw cannot_write(flags.out, "it is a folder");
  }
  if (flags.metrics.empty()) return;
  metrics_.open(flags.metrics, std::ios::app);
  if (!metrics_) throw cannot_write(flags.metrics, errno_text());
}

void Reporter::on_step(const StepResult& result) {
  ++steps_;
  loss_sum_ += result.loss;
  const Time now = Clock::now();
  const bool due = flags_.log_every > 0
                       ? result.step / flags_.log_every != reported_step_ / flags_.log_every
                       : now - interval_began_ >= kProgressInterval;
  if (!due && result.step < total_steps_) return;

  const double loss = loss_sum_ / static_cast<double>(steps_);
  const double step_seconds = seconds(now - interval_began_) /
                              static_cast<double>(std::max(result.step - reported_step_, steps_));
  const double rate = static_cast<double>(samples_per_step_) / step_seconds;
  const double left =
      step_seconds * static_cast<double>(std::max<int64_t>(total_steps_ - result.step, 0));
  fmt::print("step {}/{}  loss {:.4f}  {:.0f} samples/s  {} left\n", result.step, total_steps_,
             loss, rate, clock_face(left));
  nlohmann::ordered_json line = {
      {"event", "train"}, {"step", result.step},        {"loss", loss},
      {"lr", result.lr},  {"samples_per_second", rate}, {"seconds", seconds(now - began_)}};
  if (result.grad_norm) line["grad_norm"] = *result.grad_norm;
  record(line.dump());
  interval_began_ = now;
  reported_step_ = result.step;
  steps_ = 0;
  loss_sum_ = 0;
}

void Reporter::on_evaluation(int64_t step, const Evaluation& evaluation, Duration took) {
  interval_began_ += took;
  const std::string when = step >= total_steps_ ? "" : fmt::format(" at step {}", step);
  nlohmann::ordered_json line = {{"event", "test"}, {"step", step}, {"loss", evaluation.loss}};
  fmt::print("test loss{}: {:.4f}\n", when, evaluation.loss);
  if (evaluation.accuracy) {
    fmt::print("test accuracy{}: {:.4f}\n", when, *evaluation.accuracy);
    line["accuracy"] = *evaluation.accuracy;
  }
  record(line.dump());
}

void Reporter::record(const std::string& json) {
  if (!metrics_.is_open() || metrics_ << json << '\n' << std::flush) return;
  // Losing the training over its metrics would be worse.
  fmt::print(stderr, "{} No more metrics will be written.\n",
             cannot_write(flags_.metrics, errno_text()).what());
  metrics_.close();
}

}  // namespace shardstep::trainer
