#pragma once

#include <cuda_runtime_api.h>

#include "worker/core/device/element_run.h"

// The CUDA kernels behind Device::pack() and Device::unpack(). Each launch serves many tensors.

namespace shardstep::cuda {

cudaError_t launch_pack(cudaStream_t stream, const ElementRun* runs, size_t count, void* flat,
                        uint64_t* alarm);
cudaError_t launch_unpack(cudaStream_t stream, const ElementRun* runs, size_t count,
                          const void* flat);

}  // namespace shardstep::cuda
