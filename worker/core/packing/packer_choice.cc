#include "worker/core/packing/packer_choice.h"

#include <mutex>

#include "worker/core/device/test_device.h"
#include "worker/core/net/network.h"
#include "worker/core/packing/staged_packer.h"

namespace shardstep {

std::unique_ptr<ChunkPacker> make_packer(const Settings& settings, int device,
                                         const std::shared_ptr<const Placement>& placement) {
  if (device >= 0) return std::make_unique<StagedPacker>(placement, open_cuda_device(device));
  if (!settings.test_device_seed) return std::make_unique<HostPacker>(placement);
  static std::once_flag warned;
  std::call_once(
      warned, say,
      "SHARDSTEP_TEST_DEVICE is set, so tensors take a slow path that is only for tests.");
  return std::make_unique<StagedPacker>(
      placement, std::make_shared<TestDevice>(*settings.test_device_seed + settings.rank));
}

int device_of(const std::vector<TensorView>& values) {
  return values.empty() ? -1 : values.front().device;
}

}  // namespace shardstep
