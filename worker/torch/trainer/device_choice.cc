#include "worker/torch/trainer/device_choice.h"

#include <dlfcn.h>

#include <regex>

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <fmt/format.h>
#include <torch/cuda.h>

#include "common/base/text.h"
#include "shardstep/error.h"
#include "worker/core/device/device.h"

namespace shardstep::trainer {
namespace {

/// Also loads LibTorch's CUDA back end, which would double the start-up time of a CPU worker.
std::optional<std::string> why_no_gpu() {
  dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_GLOBAL);
  const bool has_back_end = c10::impl::hasDeviceGuardImpl(c10::kCUDA) && at::Context::hasCUDART();
  const auto why = why_no_cuda();
  if (!why && has_back_end && torch::cuda::device_count() > 0) return std::nullopt;
  return fmt::format("{}. LibTorch's CUDA back end is {}", why.value_or("LibTorch sees no GPU"),
                     has_back_end ? "loaded" : "not in this program");
}

}  // namespace

c10::Device choose_device(const std::string& flag, int local_rank) {
  std::smatch match;
  if (!std::regex_match(flag, match, std::regex(R"(auto|cpu|cuda(?::(\d{1,3}))?)"))) {
    throw UsageError(fmt::format("--device {} is not auto, cpu, cuda or cuda:N.", quote(flag)));
  }
  if (flag == "cpu" || (flag == "auto" && why_no_cuda())) return c10::kCPU;
  if (const auto why = why_no_gpu()) {
    if (flag == "auto") return c10::kCPU;
    throw UnavailableError(fmt::format("cannot use --device {}: {}.", flag, *why));
  }
  const int count = static_cast<uint8_t>(torch::cuda::device_count());
  const int index = match[1].matched ? std::stoi(match[1]) : local_rank % count;
  if (index >= count) {
    throw UnavailableError(
        fmt::format("cannot use --device {}: the last GPU here is cuda:{}.", flag, count - 1));
  }
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)};
}

AutocastGuard::AutocastGuard(c10::Device device, bool enabled) : type_(device.type()) {
  at::autocast::set_autocast_dtype(type_, at::kBFloat16);
  at::autocast::set_autocast_enabled(type_, enabled);
}

AutocastGuard::~AutocastGuard() {
  at::autocast::set_autocast_enabled(type_, false);
  at::autocast::clear_cache();  // It holds casts of weights that the step will change.
}

}  // namespace shardstep::trainer
