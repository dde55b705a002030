#pragma once

#include <string>

#include <c10/core/Device.h>

namespace shardstep::trainer {

/// The device that --device names. Throws UsageError, or UnavailableError if it is not there.
/// Call it before anything else of LibTorch, which looks for its CUDA back end only once.
c10::Device choose_device(const std::string& flag, int local_rank);

/// Turns bfloat16 autocast on for as long as it lives, if `enabled`.
class AutocastGuard {
 public:
  AutocastGuard(c10::Device device, bool enabled);
  AutocastGuard(const AutocastGuard&) = delete;
  AutocastGuard& operator=(const AutocastGuard&) = delete;
  ~AutocastGuard();

 private:
  c10::DeviceType type_;
};

}  // namespace shardstep::trainer
