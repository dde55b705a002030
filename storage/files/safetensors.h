#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "common/job/manifest.h"
#include "common/memory/bytes.h"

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

// For files that are too large to hold in memory.

struct TensorExtent {
  DType dtype = DType::Float32;
  std::vector<int64_t> shape;
  /// From the start of the file.
  uint64_t offset = 0;

  uint64_t bytes() const { return element_count(shape) * dtype_size(dtype); }
};

using TensorExtents = std::map<std::string, TensorExtent>;

/// Reads and checks only the header. Throws DataError, naming the file and the fault.
TensorExtents read_safetensors_header(const std::filesystem::path& path);

/// Sets each offset, and returns the bytes that the file starts with. Throws DataError for a tensor
/// that the format cannot hold.
std::string lay_out_safetensors(TensorExtents& tensors,
                                const std::map<std::string, std::string>& metadata = {});

}  // namespace shardstep
