#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "common/bytes.h"
#include "common/manifest.h"

// The safetensors file format: a length, a JSON table, and row-major little-endian data.

namespace shardstep {

struct StoredTensor {
  DType dtype = DType::Float32;
  std::vector<int64_t> shape;
  /// Aligned for `dtype`.
  Bytes data;
};

using StoredTensors = std::map<std::string, StoredTensor>;

/// The tensors refer to a mapping of the file. Throws DataError, naming the file and the fault.
StoredTensors read_safetensors(const std::filesystem::path& path);

/// Replaces the file whole or not at all. Throws DataError.
void write_safetensors(const std::filesystem::path& path, const StoredTensors& tensors);

}  // namespace shardstep
