#pragma once

#include <cuda_runtime_api.h>

#include "worker/core/device/element_run.h"
#include "worker/core/device/quantize_run.h"

// The CUDA kernels behind Device's pack(), unpack() and quantize(). Each launch serves many
// tensors.

namespace shardstep::cuda {

cudaError_t launch_pack(cudaStream_t stream, const ElementRun* runs, size_t count, void* flat,
                        uint64_t* alarm);
cudaError_t launch_unpack(cudaStream_t stream, const ElementRun* runs, size_t count,
                          const void* flat);
cudaError_t launch_quantize(cudaStream_t stream, const QuantizeRun* runs, size_t count,
                            QuantizeArrays arrays);

}  // namespace shardstep::cuda
