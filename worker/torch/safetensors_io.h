#pragma once

#include <filesystem>
#include <map>
#include <string>

#include <ATen/core/Tensor.h>

// safetensors files as LibTorch tensors. Both calls throw DataError.

namespace shardstep {

using TensorMap = std::map<std::string, at::Tensor>;

/// The tensors refer to a private mapping of the file, so a file larger than memory is fine.
TensorMap load_tensors(const std::filesystem::path& path);

/// A tied tensor is written under each of its names.
void save_tensors(const std::filesystem::path& path, const TensorMap& tensors);

}  // namespace shardstep
