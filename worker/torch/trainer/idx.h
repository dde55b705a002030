#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

// The IDX format of MNIST and its relatives. Every error is a DataError that names the file.

namespace shardstep::trainer {

struct IdxFile {
  std::filesystem::path path;
  std::vector<int64_t> shape;
  std::vector<uint8_t> values;
};

/// Reads unsigned bytes, gzipped or not, whatever the file is called.
IdxFile read_idx(const std::filesystem::path& path);

struct LabelledImages {
  /// [count, height, width] or [count, height, width, channels].
  IdxFile images;
  IdxFile labels;
};

struct ImageFolder {
  LabelledImages train;
  std::optional<LabelledImages> test;
};

/// Finds files named like train-images-idx3-ubyte[.gz] and t10k- or test-labels-idx1-ubyte[.gz].
ImageFolder read_image_folder(const std::filesystem::path& folder);

}  // namespace shardstep::trainer
