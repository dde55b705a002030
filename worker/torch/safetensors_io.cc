#include "worker/torch/safetensors_io.h"

#include <ATen/ops/from_blob.h>

#include "storage/files/safetensors.h"
#include "worker/core/model/model_adapter.h"
#include "worker/torch/dtypes.h"

namespace shardstep {

TensorMap load_tensors(const std::filesystem::path& path) {
  TensorMap tensors;
  for (const auto& [name, stored] : read_safetensors(path)) {
    tensors[name] = at::from_blob(
        stored.data.data(), stored.shape, [keep = stored.data](void*) {},
        at::TensorOptions(to_scalar_type(stored.dtype)));
  }
  return tensors;
}

void save_tensors(const std::filesystem::path& path, const TensorMap& tensors) {
  StoredTensors stored;
  for (const auto& [name, tensor] : tensors) {
    const auto dtype = to_dtype(tensor.scalar_type());
    if (!dtype) throw unsupported_dtype(name, c10::toString(tensor.scalar_type()));
    const auto flat = std::make_shared<at::Tensor>(tensor.detach().cpu().contiguous());
    stored[name] = {*dtype, tensor.sizes().vec(), Bytes(flat, flat->data_ptr(), flat->nbytes())};
  }
  write_safetensors(path, stored);
}

}  // namespace shardstep
