// Takes the place of cuda_device.cc in a build without CUDA.

#include "shardstep/error.h"
#include "worker/core/device/device.h"

namespace shardstep {
namespace {

constexpr const char* kReason =
    "Shardstep was built without CUDA. Build it again where nvcc 12.0 or later is on PATH";

}  // namespace

std::optional<std::string> why_no_cuda() { return kReason; }

std::shared_ptr<Device> open_cuda_device(int index) {
  throw UnavailableError("cannot use cuda:" + std::to_string(index) + ": " + kReason + ".");
}

}  // namespace shardstep
