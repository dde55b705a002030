#include <algorithm>

#include "worker/cuda/kernels.h"

namespace shardstep::cuda {
namespace {

constexpr unsigned kThreads = 256;
/// Per run. These kernels share the GPU with backward, and a copy over PCIe is the limit anyway.
constexpr unsigned kMostBlocks = 128;

/// Passed by value, within the 4 KiB that a kernel's arguments may take, so that no table on the
/// device has to be kept alive.
struct Batch {
  static constexpr size_t kRuns = 30;
  ElementRun runs[kRuns];
};
static_assert(sizeof(Batch) + 2 * sizeof(void*) <= 4096);

// The blocks of one row of the grid share one run.

__global__ void pack(const __grid_constant__ Batch batch, void* flat, uint64_t* alarm) {
  const ElementRun& run = batch.runs[blockIdx.y];
  bool finite = true;
  for (uint32_t i = blockIdx.x * kThreads + threadIdx.x; i < run.count; i += gridDim.x * kThreads) {
    if (!pack_element(run, i, flat)) finite = false;
  }
  if (__syncthreads_or(!finite) && threadIdx.x == 0) *alarm = run.alarm;
}

__global__ void unpack(const __grid_constant__ Batch batch, const void* flat) {
  const ElementRun& run = batch.runs[blockIdx.y];
  for (uint32_t i = blockIdx.x * kThreads + threadIdx.x; i < run.count; i += gridDim.x * kThreads) {
    unpack_element(run, i, flat);
  }
}

template <typename... Arguments>
cudaError_t launch(void (*kernel)(Batch, Arguments...), cudaStream_t stream, const ElementRun* runs,
                   size_t count, Arguments... arguments) {
  for (size_t first = 0; first < count; first += Batch::kRuns) {
    Batch batch;
    const auto size = static_cast<unsigned>(std::min(Batch::kRuns, count - first));
    uint32_t longest = 1;
    for (unsigned i = 0; i < size; ++i) {
      batch.runs[i] = runs[first + i];
      longest = std::max(longest, batch.runs[i].count);
    }
    const dim3 grid(std::min((longest + kThreads - 1) / kThreads, kMostBlocks), size);
    void* pointers[] = {&batch, &arguments...};
    const cudaError_t status = cudaLaunchKernel(reinterpret_cast<const void*>(kernel), grid,
                                                dim3(kThreads), pointers, 0, stream);
    if (status != cudaSuccess) return status;
  }
  return cudaSuccess;
}

}  // namespace

cudaError_t launch_pack(cudaStream_t stream, const ElementRun* runs, size_t count, void* flat,
                        uint64_t* alarm) {
  return launch(pack, stream, runs, count, flat, alarm);
}

cudaError_t launch_unpack(cudaStream_t stream, const ElementRun* runs, size_t count,
                          const void* flat) {
  return launch(unpack, stream, runs, count, flat);
}

}  // namespace shardstep::cuda
