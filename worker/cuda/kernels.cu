#include <algorithm>

#include "worker/cuda/kernels.h"

namespace shardstep::cuda {
namespace {

constexpr unsigned kThreads = 256;
/// Per run. These kernels share the GPU with backward, and a copy over PCIe is the limit anyway.
constexpr unsigned kMostBlocks = 128;

/// Passed by value, within the 4 KiB that a kernel's arguments may take, so that no table on the
/// device has to be kept alive.
template <typename Run>
struct Batch {
  static constexpr size_t kRuns = 30;
  Run runs[kRuns];
};
static_assert(sizeof(Batch<ElementRun>) + 2 * sizeof(void*) <= 4096);

// The blocks of one row of the grid share one run.

__global__ void pack(const __grid_constant__ Batch<ElementRun> batch, void* flat, uint64_t* alarm) {
  const ElementRun& run = batch.runs[blockIdx.y];
  bool finite = true;
  for (uint32_t i = blockIdx.x * kThreads + threadIdx.x; i < run.count; i += gridDim.x * kThreads) {
    if (!pack_element(run, i, flat)) finite = false;
  }
  if (__syncthreads_or(!finite) && threadIdx.x == 0) *alarm = run.alarm;
}

__global__ void unpack(const __grid_constant__ Batch<ElementRun> batch, const void* flat) {
  const ElementRun& run = batch.runs[blockIdx.y];
  for (uint32_t i = blockIdx.x * kThreads + threadIdx.x; i < run.count; i += gridDim.x * kThreads) {
    unpack_element(run, i, flat);
  }
}

__global__ void quantize(const __grid_constant__ Batch<QuantizeRun> batch, QuantizeArrays arrays) {
  const QuantizeRun& run = batch.runs[blockIdx.y];
  for (uint32_t i = blockIdx.x * kThreads + threadIdx.x; i * QuantizeRun::kBlock < run.count;
       i += gridDim.x * kThreads) {
    quantize_block(run, i * QuantizeRun::kBlock, arrays);
  }
}

template <typename Run, typename... Arguments>
cudaError_t launch(void (*kernel)(Batch<Run>, Arguments...), cudaStream_t stream, const Run* runs,
                   size_t count, Arguments... arguments) {
  for (size_t first = 0; first < count; first += Batch<Run>::kRuns) {
    Batch<Run> batch;
    const auto size = static_cast<unsigned>(std::min(Batch<Run>::kRuns, count - first));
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

cudaError_t launch_quantize(cudaStream_t stream, const QuantizeRun* runs, size_t count,
                            QuantizeArrays arrays) {
  return launch(quantize, stream, runs, count, arrays);
}

}  // namespace shardstep::cuda
